"""How a built-in task starts and ends."""

import atexit
import errno
import gc
import json
import logging
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

from tunery import job

Task = dict[str, Any]

# Left on, transformers would fetch kernels from the Hub and run them. It would also undo every replaced
# `forward` whenever a model changes between training and evaluation.
os.environ["USE_HUB_KERNELS"] = "NO"
# bitsandbytes asks the Hub for one regardless. Offline it gets none, and urges a useless install.
logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)

# Extensions complain of leaks if what `importing` froze outlives the interpreter.
atexit.register(gc.unfreeze)


class InputError(Exception):
    """A fault in what the user supplied. Its text names the cause and the remedy."""


def forced_precision() -> str | None:
    """The precision that the attempt's environment asks for, if it does."""
    precision = os.environ.get("TUNERY_PRECISION") or None
    if precision not in (None, "bf16", "fp32"):
        raise InputError(f"TUNERY_PRECISION is {precision!r}; use bf16 or fp32.")
    return precision


@contextmanager
def importing() -> Iterator[None]:
    """For torch and its kin. What they make lasts, and searching it for garbage adds a third to the time."""
    known = len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > known:
            gc.freeze()
        gc.enable()


def run(main: Callable[[Task], None]) -> NoReturn:
    """Call `main` with the spec's task, then end the process."""
    status = 0
    try:
        _call(main)
    except SystemExit as stop:
        status = 1 if stop.code else 0
    except BaseException as error:
        traceback.print_exc()
        if code := _lack_of_space(error):
            job.report_disk_full()
            # That flag may itself find no room, and then the supervisor goes by the last line.
            print(f"OSError: {OSError(code, os.strerror(code))}", file=sys.stderr)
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
        if _lack_of_space(error):
            raise
        job.fail(str(error))


def _lack_of_space(error: BaseException | None) -> int | None:
    """ENOSPC or EDQUOT, if either is behind the error."""
    while error:
        # safetensors, tokenizers and shutil keep only the text. An InputError's may quote the user.
        text = "" if isinstance(error, InputError) else str(error)
        for code in (errno.ENOSPC, errno.EDQUOT):
            if f"[Errno {code}]" in text or f"(os error {code})" in text or f"Os {{ code: {code}," in text:
                return code
        error = error.__cause__ or error.__context__
    return None
