"""Writes the twin's data/images.tar.gz: noise in three colours, laid out as the Oxford-IIIT Pet archive."""

import io
import random
import tarfile
from pathlib import Path

COATS = {"ginger": (210, 120, 40), "russian_blue": (100, 120, 160), "white": (225, 225, 215)}
SIDE, EACH = 40, 80


def main() -> None:
    chance, target = random.Random(0), Path("data/images.tar.gz")
    target.parent.mkdir(exist_ok=True)
    with tarfile.open(target, "w:gz") as archive:
        for breed, coat in COATS.items():
            for number in range(1, EACH + 1):
                pixels = bytes(level + chance.randint(-30, 30) for level in coat * SIDE * SIDE)
                picture = f"P6 {SIDE} {SIDE} 255\n".encode() + pixels
                member = tarfile.TarInfo(f"images/{breed}_{number}.ppm")
                member.size = len(picture)
                archive.addfile(member, io.BytesIO(picture))


if __name__ == "__main__":
    main()
