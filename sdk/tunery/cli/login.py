"""`tunery login` and `logout`."""

from __future__ import annotations

import os
import sys
from argparse import Namespace

import tunery
from tunery import config
from tunery.cli import prompts, service, terminal
from tunery.cli.errors import Problem


def login(args: Namespace) -> None:
    url = args.url or os.environ.get("TUNERY_URL")
    if not url and sys.stdin.isatty() and not args.key_stdin:
        url = prompts.line(f"The service's address [{config.DEFAULT_URL}]: ")
    key = prompts.hidden("API key: ", from_stdin=args.key_stdin).strip()
    if not key:
        raise Problem("No key was given. Type it at the prompt, or send it to standard input.")
    client = tunery.Client(url or config.DEFAULT_URL, key, max_retries=1)
    try:
        client.clusters.list().first()
    except tunery.AuthenticationFailed:
        raise Problem(
            f"{client.url} does not accept this key. Check that it is whole.", code="invalid_api_key"
        ) from None
    path = config.save_login(client.url, key)
    service.confirm(args, {"url": client.url, "path": str(path)}, f"Logged in to {client.url}.")
    for variable, value in (("TUNERY_URL", url), ("TUNERY_API_KEY", key)):
        if os.environ.get(variable) not in (None, "", value):
            terminal.note(f"{variable} is set, and overrides this login.", "yellow")


def logout(args: Namespace) -> None:
    saved = config.load_login(os.environ.get("TUNERY_URL"))
    if saved:
        config.forget_login(saved.url)
    sentence = f"Logged out of {saved.url}. The key stays valid." if saved else "You were not logged in."
    service.confirm(args, {"url": saved and saved.url}, sentence)
