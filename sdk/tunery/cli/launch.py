"""What `tune` and `run` share once the job is described: create it, then detach or follow."""

from __future__ import annotations

from argparse import Namespace
from typing import TYPE_CHECKING, Any, Callable

from tunery.cli import errors, following, service, sweep
from tunery.cli.errors import Problem

if TYPE_CHECKING:
    from tunery import Client, Job


def launch(
    args: Namespace,
    client: Client,
    body: dict[str, Any],
    points: list[sweep.Point],
    create: Callable[[dict[str, Any], sweep.Point], Job],
    follow: Callable[[Job], int],
) -> int:
    def create_or_warn(body: dict[str, Any], point: sweep.Point) -> Job:
        try:
            return create(body, point)
        except KeyboardInterrupt:
            message = "Interrupted while a job was being created. `tunery jobs` shows whether it was."
            raise Problem(message, errors.INTERRUPTED, "interrupted") from None

    if points:
        return sweep.run(args, client, body, points, create_or_warn)
    job = create_or_warn(body, {})
    way_back = f"tunery {'watch' if job.kind == 'fine_tune' else 'logs -f'} {job.id}"
    with following.detachable([job], way_back):
        following.announce(job)
        if not args.detach:
            return follow(job)
    service.confirm(args, job, job.id)
    return errors.OK
