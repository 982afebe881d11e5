"""Conversations to token arrays, and a report on what will be learned from them."""

import json
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

from tunery import job
from tunery_runtime import base_model
from tunery_runtime.chat import ChatFormat
from tunery_runtime.task import InputError, Task
from tunery_runtime.token_store import Sequence, TokenWriter

LISTED_RECORDS = 100
NAMED_RECORDS = 5
EXAMPLE_TOKENS = 2048


@dataclass
class Affected:
    """How many records something happened to, and the first of them, counted from 1."""

    count: int = 0
    records: list[int] = field(default_factory=list)

    def add(self, number: int) -> None:
        self.count += 1
        if len(self.records) < LISTED_RECORDS:
            self.records.append(number)

    def __str__(self) -> str:
        named = ", ".join(map(str, self.records[:NAMED_RECORDS]))
        more = f" and {self.count - NAMED_RECORDS} more" if self.count > NAMED_RECORDS else ""
        return f"{'record' if self.count == 1 else 'records'} {named}{more}"


def prepare(task: Task, outputs: Path) -> dict[str, Any]:
    model_dir = Path(task["model_dir"])
    context = base_model.context_length(base_model.load_config(model_dir))
    chat = ChatFormat.load(model_dir)
    chat.save(outputs / "chat_format")
    preparation = Preparation(chat, min(task["max_length"], context or task["max_length"]), context)
    training = preparation.tokenize(Path(task["training_records"]), outputs / "training")
    validation = task["validation_records"] and preparation.tokenize(
        Path(task["validation_records"]), outputs / "validation"
    )
    return {
        **training,
        "validation": validation,
        "max_length": preparation.max_length,
        "context_length": context,
        "stop_token": chat.decode([chat.end_of_turn], special=True),
        "example": preparation.example,
        "warnings": preparation.warnings,
    }


def to_sequences(chat: ChatFormat, record: dict[str, Any], max_length: int) -> tuple[list[Sequence], bool]:
    """The record's sequences, and whether `max_length` cut off something to learn."""
    sequences: list[Sequence] = []
    for prompt, answer in chat.turns(_messages(record), record.get("tools") or []):
        if len(prompt) >= max_length:
            return sequences, True
        # A turn shares the sequence before it only if that is exactly how its own prompt begins.
        continues = bool(sequences) and prompt[: len(sequences[-1].ids)] == sequences[-1].ids
        earlier = sequences.pop().trained if continues else []
        kept = answer[: max_length - len(prompt)]
        sequences.append(
            Sequence(prompt + kept, earlier + [0] * (len(prompt) - len(earlier)) + [1] * len(kept))
        )
        if len(kept) < len(answer):
            return sequences, True
    return sequences, False


class Preparation:
    def __init__(self, chat: ChatFormat, max_length: int, context: int | None) -> None:
        self._chat = chat
        self.max_length = max_length
        self._remedy = "shorten the records" if max_length == context else "raise max_length"
        self.example: dict[str, Any] | None = None
        self.warnings: list[str] = []
        if not chat.has_own_template:
            self.warnings.append("The model has no chat template, so a plain one is used and saved with it.")

    def tokenize(self, records: Path, folder: Path) -> dict[str, Any]:
        split = folder.name
        truncated, dropped = Affected(), Affected()
        with records.open("rb") as lines, TokenWriter(folder) as writer:
            for number, line in enumerate(lines, start=1):
                if job.should_suspend():
                    job.suspend()
                record = json.loads(line)
                try:
                    sequences, cut = to_sequences(self._chat, record, self.max_length)
                except InputError as error:
                    raise InputError(
                        f"Record {number} of the {split} file cannot be used. {error}"
                    ) from error
                self._note_fallbacks(record)
                if not sequences:
                    dropped.add(number)
                    continue
                if cut:
                    truncated.add(number)
                writer.add(sequences)
                self.example = self.example or {"record": number, "spans": self._spans(sequences[0])}

        limit = f"the first {self.max_length} tokens"
        if writer.examples == 0:
            raise InputError(
                f"The {split} file leaves nothing to learn: no record has an assistant turn with a weight "
                f"of 1 within {limit}; add one or {self._remedy}."
            )
        if truncated.count:
            self.warnings.append(f"Only {limit} are used of {split} {truncated}; to use all, {self._remedy}.")
        if dropped.count:
            self.warnings.append(f"Left out, with nothing to learn within {limit}: {split} {dropped}.")
        return {
            "examples": writer.examples,
            "tokens": writer.tokens,
            "loss_tokens": writer.loss_tokens,
            "truncated": vars(truncated),
            "dropped": vars(dropped),
        }

    def _note_fallbacks(self, record: dict[str, Any]) -> None:
        messages = _messages(record)
        roles = {message["role"] for message in messages}
        uses_tools = record.get("tools") or "tool" in roles or any(m.get("tool_calls") for m in messages)
        notes = {
            "The chat template has no place for tools, so they are written as text, in serving too.": (
                uses_tools and not self._chat.writes_tools
            ),
            "The chat template has no system role, so that text opens the user's message, in serving too.": (
                "system" in roles and not self._chat.writes_system
            ),
            "Most chat templates leave out a message's name; if names matter, put them in the text.": (
                any(message.get("name") and message["role"] != "tool" for message in messages)
            ),
        }
        self.warnings += [note for note, applies in notes.items() if applies and note not in self.warnings]

    def _spans(self, sequence: Sequence) -> list[dict[str, Any]]:
        tokens = list(zip(sequence.ids, sequence.trained, strict=True))[:EXAMPLE_TOKENS]
        return [
            {
                "text": self._chat.decode([token for token, _ in run], special=True).replace("\0", "\ufffd"),
                "trained": bool(trained),
            }
            for trained, run in groupby(tokens, key=lambda token: token[1])
        ]


def _messages(record: dict[str, Any]) -> list[dict[str, Any]]:
    if "messages" in record:
        return list(record["messages"])
    if "completion" not in record:
        raise InputError("Supervised fine-tuning needs messages, or a prompt and a completion.")
    return [
        {"role": "user", "content": record["prompt"]},
        {"role": "assistant", "content": record["completion"]},
    ]
