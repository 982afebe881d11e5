"""`tunery secrets`."""

from __future__ import annotations

from argparse import Namespace
from typing import Any

from tunery.cli import prompts, service, words
from tunery.cli.errors import Problem


def set_secret(args: Namespace) -> None:
    if "=" in args.name:
        raise Problem("Give only the secret's name. Its value is asked for, or read from standard input.")
    client = service.connect()
    limits: dict[str, Any] = {"hosts": args.host} if args.host else {}
    secret = client.secrets.create(name=args.name, value=prompts.hidden("Value: "), **limits)
    use = "" if args.host else f" A job gets it with `--secret {secret.name}`."
    service.confirm(args, secret, f"Stored {secret.name}.{use}")


def list_secrets(args: Namespace) -> None:
    service.show_list(
        args,
        service.connect().secrets.list(),
        ("NAME", "ONLY FOR", "UPDATED"),
        lambda secret: (secret.name, ", ".join(secret.get("hosts") or ()), words.ago(secret.updated_at)),
        "No secrets yet. Store one with `tunery secrets set NAME`.",
    )


def delete(args: Namespace) -> None:
    client = service.connect()
    for secret in client.secrets.list():
        if args.name in (secret.name, secret.id):
            service.confirm(args, client.secrets.delete(secret.id), f"Deleted {secret.name}.")
            return
    raise Problem(f"There is no secret `{args.name}`. See `tunery secrets list`.", code="not_found")
