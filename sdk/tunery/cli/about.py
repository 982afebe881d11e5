"""What the command says about itself."""

from __future__ import annotations

from argparse import Namespace

from tunery.cli import terminal


def version(args: Namespace) -> None:
    from importlib import metadata

    try:
        number = metadata.version("tunery")
    except metadata.PackageNotFoundError:
        number = "(not installed)"
    if args.json:
        terminal.say_json({"version": number})
    else:
        terminal.say(f"tunery {number}")


def completion(args: Namespace) -> None:
    from argcomplete.shell_integration import shellcode

    script = shellcode(["tunery"], shell=args.shell)
    if args.json:
        terminal.say_json({"shell": args.shell, "script": script})
    else:
        print(script)
