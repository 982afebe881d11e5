"""Writes the twin's data/corpus.txt, from a small grammar, and its data/vocab.txt."""

import random
from pathlib import Path

SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
HABITS = ["cats chase mice", "bees make honey", "owls hunt voles", "cows eat grass", "moles dig tunnels"]
TIMES = ["at night", "in spring", "every day", "after rain"]


def main() -> None:
    chance = random.Random(0)
    passages = [
        " ".join(f"{chance.choice(HABITS)} {chance.choice(TIMES)} ." for _ in range(chance.randint(2, 10)))
        for _ in range(2000)
    ]
    words = sorted({word for passage in passages for word in passage.split()})
    Path("data").mkdir(exist_ok=True)
    Path("data/corpus.txt").write_text("\n".join(passages) + "\n")
    Path("data/vocab.txt").write_text("\n".join(SPECIAL + words) + "\n")


if __name__ == "__main__":
    main()
