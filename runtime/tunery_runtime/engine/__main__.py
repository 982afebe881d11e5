import asyncio

from tunery import job
from tunery_runtime.task import Task, importing, run

with importing():
    from tunery_runtime.engine import replica


def main(task: Task) -> None:
    if asyncio.run(replica.serve(task)) == "suspended":
        job.suspend()


run(main)
