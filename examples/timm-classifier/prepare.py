"""Unpacks an archive of CLASS_NUMBER.jpg pictures into train/CLASS and valid/CLASS, scaled down."""

import argparse
import re
import sys
import tarfile
from collections import Counter
from pathlib import Path

from PIL import Image

NAME = re.compile(r"(?P<label>\w+)_(?P<number>\d+)\.(jpe?g|png|ppm)", re.IGNORECASE)
LONGEST_SIDE = 384
HOLD_OUT_EVERY = 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--archive", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()

    counts: Counter[str] = Counter()
    with tarfile.open(args.archive) as archive:
        for member in archive:
            name = NAME.fullmatch(Path(member.name).name)
            if not (name and (file := archive.extractfile(member))):
                continue
            split = "train" if int(name["number"]) % HOLD_OUT_EVERY else "valid"
            folder = args.out / split / name["label"]
            folder.mkdir(parents=True, exist_ok=True)
            picture = Image.open(file).convert("RGB")
            picture.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
            picture.save(folder / f"{name['number']}.jpg", quality=92)
            counts[split] += 1
    if not counts:
        sys.exit(f"{args.archive.name} has no picture with a name like Bengal_12.jpg.")
    print(f"{counts['train']} pictures to train on, and {counts['valid']} to validate with.")


if __name__ == "__main__":
    main()
