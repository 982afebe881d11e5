"""`tunery chat`."""

from __future__ import annotations

import sys
from argparse import Namespace
from contextlib import suppress
from typing import Any

import tunery
from tunery.cli import job_file, prompts, service, terminal
from tunery.cli.errors import Problem


def chat(args: Namespace) -> None:
    client = service.connect()
    model = _model(client, args.model)
    settings = job_file.given(args, ("temperature", "max_tokens"))
    messages: list[Any] = [{"role": "system", "content": args.system}] if args.system else []

    def answer(question: str) -> None:
        asked = [*messages, {"role": "user", "content": question}]
        if args.json:
            reply = client.chat(model, asked, **settings)
            terminal.say_json(reply, compact=True)
            text = reply.text
        else:
            text = _stream(client, model, asked, settings)
        messages[:] = [*asked, {"role": "assistant", "content": text}]

    if args.message is not None or not sys.stdin.isatty():
        question = sys.stdin.read().rstrip("\n") if args.message is None else args.message
        if not question:
            raise Problem("There is no message. Give it after the model, or on standard input.")
        answer(question)
        return
    terminal.note(f"Talking to {model}. Its first answer waits for it to load. Ctrl-D ends.", "dim")
    while (question := _next_question()) is not None:
        if question:
            # Ctrl-C drops this turn, and keeps the conversation.
            with suppress(KeyboardInterrupt):
                answer(question)


def _next_question() -> str | None:
    try:
        return prompts.edited("> ").strip()
    except EOFError:
        terminal.note()
        return None


def _stream(client: tunery.Client, model: str, messages: list[Any], settings: dict[str, Any]) -> str:
    text, on_terminal = "", sys.stdout.isatty()
    try:
        for chunk in client.chat_stream(model, messages, **settings):
            print(terminal.clean(chunk.text, keep="\n\t") if on_terminal else chunk.text, end="", flush=True)
            text += chunk.text
    finally:
        if text:
            print()
    return text


def _model(client: tunery.Client, word: str) -> str:
    if word != "last" and not word.startswith(("ftjob-", "job-")):
        return word
    job = service.find_job(client, word)
    if not job.get("fine_tuned_model"):
        why = f"is {job.status}" if job.kind == "fine_tune" and not job.dry_run else "trains no model"
        raise Problem(f"{job.id} {why}, so there is nothing to talk to. See `tunery models`.")
    return str(job["fine_tuned_model"])
