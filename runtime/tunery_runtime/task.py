"""How a built-in task starts and ends."""

import errno
import json
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from tunery import job

Task = dict[str, Any]


class InputError(Exception):
    """A fault in what the user supplied. Its text names the cause and the remedy."""


def run(main: Callable[[Task], None]) -> NoReturn:
    """Call `main` with the spec's task, then end the process."""
    status = 0
    try:
        _call(main)
    except SystemExit as stop:
        status = 1 if stop.code else 0
    except BaseException:
        traceback.print_exc()
        status = 1
    sys.stdout.flush()
    sys.stderr.flush()
    # An orderly shutdown spends a second unloading torch, and can wait for ever on a lost peer.
    os._exit(status)


def _call(main: Callable[[Task], None]) -> None:
    run_folder = Path(os.environ["TUNERY_RUN_FOLDER"])
    try:
        main(json.loads((run_folder / "spec.json").read_bytes())["task"])
    except InputError as error:
        job.fail(str(error))
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        job.fail(f"There is no room to write in {run_folder} ({error.strerror}); free some space.")
