"""The `tunery` command. So that `--help` is quick, nothing is imported before it is needed."""

from __future__ import annotations

import io
import os
import sys
from contextlib import suppress
from importlib import import_module
from typing import Sequence

from tunery.cli import errors, parser
from tunery.cli.errors import Problem


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, os.fdopen(os.open(os.devnull, os.O_RDWR), mode))
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        status = _run(arguments)
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        status = errors.CLOSED_PIPE
    except KeyboardInterrupt:
        status = errors.INTERRUPTED
    except OSError as error:
        with suppress(OSError):
            print(f"error: The output could not be written: {error.strerror}.", file=sys.stderr)
        status = errors.REFUSED
    # Python flushes both once more as it exits, and would report the same failure.
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    return status


def _run(arguments: list[str]) -> int:
    as_json = "--json" in arguments[: arguments.index("--") if "--" in arguments else None]
    try:
        commands = parser.build()
        if "_ARGCOMPLETE" in os.environ:
            import argcomplete

            argcomplete.autocomplete(commands, always_complete_options=False)
        args, unknown = commands.parse_known_args(arguments)
        as_json = args.json
        if unknown:
            args.parser.refuse(unknown[0])
        if args.function is None:
            args.parser.print_help()
            return errors.OK
        module, function = args.function.split(":")
        return getattr(import_module(f"tunery.cli.{module}"), function)(args) or errors.OK
    except SystemExit as ending:
        return ending.code if isinstance(ending.code, int) else errors.REFUSED
    except BrokenPipeError:
        raise
    except (Exception, KeyboardInterrupt) as error:
        if os.environ.get("TUNERY_DEBUG") and not isinstance(error, Problem):
            raise
        from tunery.cli.explaining import explain

        return explain(error, as_json)
