"""`tunery workspace`."""

from __future__ import annotations

from argparse import Namespace
from dataclasses import asdict
from pathlib import Path

import tunery
from tunery.cli import service, terminal, words
from tunery.cli.errors import Problem


def snapshot(client: tunery.Client, folder: Path, name: str | None) -> tunery.Push:
    """Push the folder, and say what that took."""
    name = name or tunery.workspace_name(folder)
    pushed = client.workspaces.push(name, folder)
    for warning in pushed.skipped:
        terminal.note(warning, "yellow")
    held = f"{words.count(pushed.snapshot.file_count, 'file')}, {words.size(pushed.snapshot.bytes)}"
    sent = (
        f"sent {pushed.sent_files:,} ({words.size(pushed.sent_bytes)})"
        if pushed.sent_files
        else "nothing to send"
    )
    terminal.note(f"Workspace {name}: {held}; {sent}.")
    return pushed


def refuse_home(folder: Path, remedy: str) -> None:
    """Everyone in the project can read a snapshot, and a home folder holds keys."""
    home = Path.home().resolve()
    if folder.resolve() in (home, *home.parents):
        raise Problem(f"This would upload all of {folder.resolve()}. Go to your project's folder, {remedy}.")


def push(args: Namespace) -> None:
    if not args.folder:
        refuse_home(Path(), "or name it")
    pushed = snapshot(service.connect(), Path(args.folder or "."), args.name)
    service.confirm(args, vars(pushed), pushed.snapshot.id)


def pull(args: Namespace) -> None:
    name = args.name or tunery.workspace_name(args.to)
    try:
        pulled = service.connect().workspaces.pull(name, args.to, args.snapshot, force=args.force)
    except tunery.LocalChanges as error:
        message = str(error).replace("force it", "add `--force`")
        raise Problem(message, code="local_changes", paths=error.paths) from None
    for path in pulled.kept:
        terminal.note(f"Kept your changes to {path}.", "yellow")
    written, removed = words.count(len(pulled.written), "file"), len(pulled.removed)
    service.confirm(args, vars(pulled), f"Pulled {pulled.snapshot.id}: wrote {written}, removed {removed:,}.")


def diff(args: Namespace) -> None:
    name = args.name or tunery.workspace_name(args.folder or ".")
    changes = service.connect().workspaces.diff(name, args.folder or ".", args.snapshot)
    if args.json:
        terminal.say_json(asdict(changes))
        return
    kinds = ((changes.added, "A", "green"), (changes.changed, "M", "yellow"), (changes.removed, "D", "red"))
    for path, mark, style in sorted((path, mark, style) for paths, mark, style in kinds for path in paths):
        terminal.say(f"{mark} {path}", style)
    if not changes:
        terminal.note("No changes.")


def list_workspaces(args: Namespace) -> None:
    workspaces = service.connect().workspaces
    if args.name:
        service.show_list(
            args,
            workspaces.snapshots(args.name),
            ("ID", "FILES", "SIZE", "PUSHED"),
            lambda one: (one.id, one.file_count, words.size(one.bytes), words.ago(one.created_at)),
            "It has no snapshots.",
        )
        return

    service.show_list(
        args,
        workspaces.list(),
        ("NAME", "SNAPSHOT", "CREATED"),
        lambda one: (one.name, one.latest_snapshot, words.ago(one.created_at)),
        "No workspaces yet. `tunery run` and `tunery workspace push` make them.",
    )
