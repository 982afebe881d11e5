"""Writes the twin's data/corpus.jsonl: invented entries of a harbour's log."""

import json
import random
from pathlib import Path

SHIPS = ["Marigold", "Petrel", "Northern Wren", "Halcyon", "Tamarind"]
CARGOES = ["salt", "timber", "copper", "barley", "wool"]


def main() -> None:
    chance = random.Random(0)
    Path("data").mkdir(exist_ok=True)
    with Path("data/corpus.jsonl").open("w") as corpus:
        for day in range(1, 241):
            ship, tons, cargo = chance.choice(SHIPS), chance.randint(10, 99), chance.choice(CARGOES)
            text = f"Day {day}. The {ship} came in on the tide, and landed {tons} tons of {cargo}."
            print(json.dumps({"text": text}), file=corpus)


if __name__ == "__main__":
    main()
