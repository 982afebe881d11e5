"""Hugging Face `datasets` loads chat JSONL and maps it to canonical records. Prints seconds and count."""

import sys
import time
from typing import Any

import datasets

ROLES = {"system": "system", "developer": "system", "user": "user", "human": "user", "assistant": "assistant"}


def normalise(batch: dict[str, Any]) -> dict[str, Any]:
    records = []
    for messages in batch["messages"]:
        turns = [
            {"role": ROLES[turn["role"].strip().lower()], "content": turn["content"]} for turn in messages
        ]
        if not all(turn["content"] for turn in turns) or not any(
            turn["role"] == "assistant" for turn in turns
        ):
            raise ValueError("invalid record")
        records.append(turns)
    return {"messages": records}


datasets.disable_progress_bars()
started = time.perf_counter()
loaded = datasets.Dataset.from_json(sys.argv[1], cache_dir=sys.argv[2])
mapped = loaded.map(normalise, batched=True)
print(time.perf_counter() - started, len(mapped))
