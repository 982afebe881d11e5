"""`tunery download`."""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path, PurePosixPath

from tunery.cli import service, words
from tunery.cli.errors import Problem


def download(args: Namespace) -> None:
    job = service.find_job(service.connect(), args.job)
    artifacts = list(job.artifacts())
    wanted = [str(PurePosixPath(path)) for path in args.paths]
    for path in wanted:
        if not any(_is_below(artifact.path, path) for artifact in artifacts):
            tops = ", ".join(sorted({artifact.path.split("/")[0] for artifact in artifacts})) or "nothing yet"
            raise Problem(f"{job.id} has no `{path}`. It has: {tops}.", code="not_found")
    chosen = [one for one in artifacts if not wanted or any(_is_below(one.path, path) for path in wanted)]
    if args.list:
        header = ("PATH", "SIZE")
        service.show_list(args, chosen, header, lambda one: (one.path, words.size(one.bytes)), "Nothing yet.")
        return
    if not chosen:
        raise Problem(f"{job.id} is {job.status}, and has left nothing to download.", code="not_found")
    folder = Path(args.to or job.id)
    if not args.to:
        # The folder is likely to lie in the user's code, and the next `tunery run` would send it all back.
        folder.mkdir(exist_ok=True)
        (folder / ".tuneryignore").write_text("*\n")
    for path in wanted or [""]:
        job.download(folder / path, path)
    service.confirm(
        args,
        [{**artifact, "local_path": str(folder / artifact.path)} for artifact in chosen],
        f"{words.count(len(chosen), 'file')} ({words.size(sum(one.bytes for one in chosen))}) in {folder}",
    )


def _is_below(path: str, top: str) -> bool:
    return f"{path}/".startswith(f"{top}/")
