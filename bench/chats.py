"""Seeded, synthetic chat files."""

import json
import random
from pathlib import Path

MB = 1_000_000
VOCABULARY = (
    "the a of to and in that it is for on with model cluster gradient answer question café naïve order "
    'refund delivery account password "quoted" line\n because however example function return 42 3.14'
)
WORDS = VOCABULARY.split(" ")
ROLES = ["system", "user", "assistant", "user", "assistant"]


def write(path: Path, megabytes: int, *, as_array: bool = False, words: int = 44) -> None:
    """Five messages a record: about 1.5 KB at the default length. No two records are equal."""
    chance = random.Random(1)
    texts = [
        " ".join(chance.choices(WORDS, k=chance.randint(words // 2, words * 3 // 2))) for _ in range(5000)
    ]
    turns = [
        [json.dumps({"role": role, "content": text}, ensure_ascii=False) for text in texts] for role in ROLES
    ]
    with path.open("wb") as file:
        before = b"[\n" if as_array else b""
        while file.tell() < megabytes * MB:
            record = '{"messages": [' + ", ".join(chance.choice(choices) for choices in turns) + "]}"
            file.write(before + record.encode())
            before = b",\n" if as_array else b"\n"
        file.write(b"\n]\n" if as_array else b"\n")
