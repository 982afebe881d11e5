"""Asking the user. Prompts go to standard error, and secrets are never arguments, which `ps` shows."""

from __future__ import annotations

import getpass
import sys
from contextlib import suppress


def line(prompt: str) -> str:
    print(prompt, end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip()


def hidden(prompt: str, from_stdin: bool = False) -> str:
    if from_stdin or not sys.stdin.isatty():
        text = sys.stdin.read()
        return text[:-1] if text.endswith("\n") else text
    try:
        return getpass.getpass(prompt)
    except EOFError:
        return ""


def edited(prompt: str) -> str:
    """A line with editing and history, where there is a terminal for them. Raises EOFError at the end."""
    if not sys.stdout.isatty():
        print(prompt, end="", file=sys.stderr, flush=True)
        return input()
    with suppress(ImportError):
        import readline  # noqa: F401
    return input(prompt)
