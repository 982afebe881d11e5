"""One `tuneryd serve` on a PostgreSQL with default settings, and what the two spend on a piece of work."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import wrk
from harness import process_tree, servers
from harness.world import World
from processes import cpu_seconds


@dataclass
class Spent:
    """CPU seconds."""

    service: float
    database: float

    def each(self, count: int) -> str:
        service, database = self.service / count * 1e6, self.database / count * 1e6
        return f"CPU for each: tuneryd {service:,.0f} µs, PostgreSQL {database:,.0f} µs"


class Site:
    def __init__(self, world: World, postgres: servers.Postgres) -> None:
        self.admin, self.postgres, self.folder = world.service.client, postgres, world.service.folder
        self.pid, self.database_url = world.service.api.pid, world.service.database_url

    async def sql(self, statement: str) -> str:
        return await asyncio.to_thread(servers.sql, self.database_url, statement)

    async def load(self, script: str, connections: int, seconds: int) -> wrk.Run:
        return await asyncio.to_thread(wrk.load, script, self.admin.url, connections, seconds)

    def _so_far(self) -> Spent:
        database = cpu_seconds(self.postgres.process.pid)
        for pid in process_tree.descendants(self.postgres.process.pid):
            with suppress(FileNotFoundError, ProcessLookupError):
                database += cpu_seconds(pid)
        return Spent(cpu_seconds(self.pid), database)

    @contextmanager
    def spending(self) -> Iterator[Spent]:
        """What it gives is filled in at the end."""
        before, spent = self._so_far(), Spent(0, 0)
        yield spent
        after = self._so_far()
        spent.service, spent.database = after.service - before.service, after.database - before.database
