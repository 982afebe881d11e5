"""Makes the twin's base model, an untrained Stable Diffusion built from configs, and captioned pictures."""

import argparse
import runpy
from pathlib import Path

from PIL import Image

COLOURS = {"red": (220, 30, 30), "blue": (30, 30, 220)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "--builder", "--model", "--pictures":
        parser.add_argument(name, type=Path, required=True)
    args = parser.parse_args()

    builder = runpy.run_path(str(args.builder))
    builder["build"](args.model, family="2")
    for name, colour in COLOURS.items():
        for shade in range(8):
            square = Image.new("RGB", (builder["RESOLUTION"],) * 2, tuple(value + shade for value in colour))
            square.save(args.pictures / f"{name}-{shade}.png")
            (args.pictures / f"{name}-{shade}.txt").write_text(f"a {name} square")


if __name__ == "__main__":
    main()
