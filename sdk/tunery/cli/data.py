"""`tunery data`."""

from __future__ import annotations

import sys
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tunery
from tunery.cli import errors, flags, job_file, paths, questions, reports, service, terminal, words
from tunery.cli.errors import Problem

if TYPE_CHECKING:
    from tunery.types import File, FileReport


def mapping_of(args: Namespace) -> dict[str, Any]:
    mapping = job_file.given(args, flags.MAPPING)
    if mapping.get("delimiter") == "\\t":
        mapping["delimiter"] = "\t"
    job_file.merge(mapping, "columns", args.column)
    return mapping


def dataset(client: tunery.Client, source: str | Path, mapping: dict[str, Any]) -> File:
    """A local path or a file's id as a file that has been read, with the mapping if there is one."""
    file_id = client.files.upload(source).id if isinstance(source, Path) else source
    return client.files.wait(client.files.map(file_id, **mapping).id if mapping else file_id)


def report_of(client: tunery.Client, file: File) -> FileReport:
    try:
        return client.files.report(file.id)
    except tunery.ApiError:
        if file.status == "error":
            raise Problem(
                f"{file.filename} ({file.id}): {file.status_details}", code="invalid_file"
            ) from None
        raise


def upload(args: Namespace) -> int:
    client = service.connect()
    return _show(args, client, dataset(client, paths.local(args.path, Path()), mapping_of(args)))


def report(args: Namespace) -> int:
    client = service.connect()
    return _show(args, client, client.files.wait(_find(client, args.file)))


def map_file(args: Namespace) -> int:
    if not (mapping := mapping_of(args)):
        raise Problem(
            "Say how to read the file, as with `--column prompt=question`. See `tunery data map --help`."
        )
    client = service.connect()
    return _show(args, client, dataset(client, _find(client, args.file), mapping))


def list_files(args: Namespace) -> None:
    service.show_list(
        args,
        service.connect().files.list(limit=args.limit or service.DEFAULT_LIMIT),
        ("ID", "NAME", "SIZE", "PURPOSE", "STATUS", "CREATED"),
        lambda one: (
            one.id,
            one.filename,
            words.size(one.bytes),
            one.purpose,
            one.status,
            words.ago(one.created_at),
        ),
        "No files yet. Upload one with `tunery data upload PATH`.",
    )


def delete(args: Namespace) -> None:
    client = service.connect()
    file_id = _find(client, args.file)
    service.confirm(args, client.files.delete(file_id), f"Deleted {file_id}.")


def _find(client: tunery.Client, word: str) -> str:
    """The id itself, or that of the newest file of this name."""
    if paths.is_id(word):
        return word
    for file in client.files.list():
        if file.filename == word:
            return file.id
    raise Problem(f"No uploaded file has the id or name `{word}`. See `tunery data list`.", code="not_found")


def _show(args: Namespace, client: tunery.Client, file: File) -> int:
    found = report_of(client, file)
    if args.json:
        terminal.say_json({**file, "report": found})
    else:
        reports.show(file, found, sys.stdout)
        if found.question:
            questions.show(found, ["data", "map", file.id], sys.stdout)
    if file.status == "error" and not found.question:
        terminal.note(f"It cannot be trained on. {file.status_details}", "red")
    return errors.REFUSED if file.status == "error" or found.question else errors.OK
