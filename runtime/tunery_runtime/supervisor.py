"""Runs one node's share of an attempt: `python supervisor.py RUN_FOLDER`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    # Python put this folder on the path, where its modules could hide the standard library's.
    here = Path(__file__).resolve().parent
    sys.path[:] = [str(here.parent), *(entry for entry in sys.path if Path(entry).resolve() != here)]
    from tunery_runtime.supervision.node import supervise

    if len(sys.argv) != 2:
        sys.exit("usage: python supervisor.py RUN_FOLDER")
    sys.exit(supervise(Path(sys.argv[1]).absolute()))
