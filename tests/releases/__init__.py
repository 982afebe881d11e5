"""A record of each release, in a folder named by its version, and the code that makes and compares them."""

from pathlib import Path

FOLDER = Path(__file__).parent
RECORDS = sorted(path.parent for path in FOLDER.glob("*/openapi.json"))
