"""Projects with running fine-tunes, on clusters whose workers speak the real protocol and run nothing."""

import asyncio
import functools
import json
import random
import re
import time
from collections.abc import Awaitable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import aiohttp

from harness.client import Client
from harness.lessons import LESSONS, TINY
from harness.pretend_worker import ending

WORKERS = 4
TOKENS_A_STEP = 4096
CURVES = ["train_loss", "grad_norm", "learning_rate", "tokens_per_second", "epoch", "mean_token_accuracy"]
# These, the total of steps, and the tokens so far.
VALUES_A_STEP = len(CURVES) + 2
READINGS = [json.dumps({name: random.random() for name in CURVES})[1:-1] for _ in range(1000)]

T = TypeVar("T")


async def a_few_at_once(calls: Iterable[Awaitable[T]]) -> list[T]:
    room = asyncio.Semaphore(8)

    async def in_turn(call: Awaitable[T]) -> T:
        async with room:
            return await call

    return await asyncio.gather(*map(in_turn, calls))


class Link:
    """A key or a cluster's token, on connections that all share."""

    def __init__(self, http: aiohttp.ClientSession, token: str) -> None:
        self.http, self.token = http, token
        self.headers = {"Authorization": f"Bearer {token}", "Tunery-Worker": "bench.host"}

    async def send(self, method: str, path: str, body: str | None = None) -> bytes:
        headers = self.headers | {"Content-Type": "application/json"}
        async with self.http.request(method, path, data=body, headers=headers) as response:
            answer = await response.read()
            assert response.status == 200, (path, answer)
            return answer

    async def call(self, method: str, path: str, body: object = None) -> Any:
        return json.loads(await self.send(method, path, None if body is None else json.dumps(body)) or "0")


class Project(NamedTuple):
    link: Link
    fine_tune: dict[str, object]
    command: dict[str, object]


@dataclass
class Job:
    id: str
    owner: Link
    attempt: str = ""
    step: int = 0
    offset: int = 0


@functools.lru_cache(maxsize=256)
def lines(after: int, count: int, written: float) -> tuple[int, str]:
    """What a trainer writes for so many steps: its length, and itself as a JSON string."""
    text = "".join(
        f'{{"type":"metrics","time":{written},"step":{step},"values":{{{READINGS[step % len(READINGS)]},'
        f'"total_steps":1000000,"trained_tokens":{step * TOKENS_A_STEP}}}}}\n'
        for step in range(after + 1, after + count + 1)
    )
    return len(text), json.dumps(text)


class Worker:
    def __init__(self, link: Link) -> None:
        self._link = link
        self.jobs: list[Job] = []

    async def _assigned(self, prepares: bool) -> list[str]:
        """Waits until each of its jobs has such an attempt."""
        while True:
            answer = await self._link.call("POST", "/worker/v1/sync", {"capabilities": {}})
            given = answer["desired"]["assignments"]
            attempts = {one["owner_id"]: one["attempt_id"] for one in given if one["prepares"] == prepares}
            if len(attempts) == len(self.jobs):
                return [attempts[job.id] for job in self.jobs]
            await asyncio.sleep(0.2)

    async def _report(self, attempts: list[str], what: str, body: object) -> None:
        await a_few_at_once(
            self._link.call("POST", f"/worker/v1/attempts/{one}/{what}", body) for one in attempts
        )

    async def start_jobs(self) -> None:
        await self._report(await self._assigned(prepares=True), "ending", ending(preflight={}))
        attempts = await self._assigned(prepares=False)
        await self._report(attempts, "progress", {"phase": "submitted", "script": "true"})
        await self._report(
            attempts, "progress", {"phase": "running", "nodes": ["n1"], "allocated_at": time.time()}
        )
        for job, attempt in zip(self.jobs, attempts, strict=True):
            job.attempt = attempt
        # Real jobs are not all at the same step, and the service sums up every 64th.
        for first in range(min(64, len(self.jobs))):
            await self.deliver(self.jobs[first::64], 1 + first * 27 % 64)

    async def keep_polling(self) -> None:
        request: dict[str, object] = {"capabilities": {}}
        while True:
            answer = await self._link.send("POST", "/worker/v1/sync", json.dumps(request))
            request["known_revision"] = re.findall(rb'"revision":"(\w+)"', answer[:200])[0].decode()

    async def deliver(self, jobs: list[Job], steps: int) -> None:
        """One sweep's request, with so many more steps of each job."""
        deliveries, now = [], time.time()
        for job in jobs:
            length, text = lines(job.step, steps, now)
            deliveries.append(
                f'{{"attempt_id":"{job.attempt}","stretches":[{{"feed":{{"kind":"events"}},'
                f'"from_offset":{job.offset},"to_offset":{job.offset + length},"text":{text}}}]}}'
            )
            job.step, job.offset = job.step + steps, job.offset + length
        receipts = await self._link.send("POST", "/worker/v1/feeds", f"[{','.join(deliveries)}]")
        assert json.loads(receipts) == [{"offsets": [job.offset]} for job in jobs]


class Fleet:
    def __init__(self, http: aiohttp.ClientSession, admin: Client, projects: int) -> None:
        admin.http.event_hooks = {}
        ids = [admin.post("/v1/projects", name=f"project-{number}")["id"] for number in range(projects)]
        self.workers: list[Worker] = []
        self.projects: list[Project] = []
        self.jobs: list[Job] = []
        for number in range(WORKERS):
            token = admin.post("/v1/clusters", name=f"site-{number}", projects=ids)["token"]
            admin.post(f"/v1/clusters/site-{number}", allow_own_code=True, shared_by=ids)
            self.workers.append(Worker(Link(http, token)))
        for number, project in enumerate(ids):
            member = admin.with_new_key("member", project_id=project)
            member.http.event_hooks = {}
            shared = {"compute": {"cluster": f"site-{number % WORKERS}"}, "experiment": "scale"}
            fine_tune = {"model": TINY, "training_file": member.upload(LESSONS * 4).id, "hold_out": False}
            command = {"command": "python train.py"}
            self.projects.append(Project(Link(http, member.key), fine_tune | shared, command | shared))

    async def start(self, jobs_a_project: int) -> None:
        async def create(number: int, project: Project) -> None:
            made = await project.link.call("POST", "/v1/fine_tuning/jobs", project.fine_tune)
            self.jobs.append(job := Job(made["id"], project.link))
            self.workers[number % WORKERS].jobs.append(job)

        await a_few_at_once(create(*one) for one in list(enumerate(self.projects)) * jobs_a_project)
        async with asyncio.timeout(600):
            await asyncio.gather(*(worker.start_jobs() for worker in self.workers))
