"""Getting, listing and filtering, in one project that holds all the stored jobs."""

import random
from typing import NamedTuple

import wrk
from harness.plotted import Lab
from harness.servers import sql
from portal_seed import History
from scale_site import Site

PAGE = 20


class Case(NamedTuple):
    """Each of the paths gives so many jobs."""

    paths: list[str]
    found: int


class Archive:
    def __init__(self, site: Site, count: int) -> None:
        self._site, lab = site, Lab(site.admin)
        self._client, self._count = lab.client, count
        history = History(lab, site.database_url, count)
        sql(site.database_url, "VACUUM ANALYZE")
        sql(site.database_url, "CHECKPOINT")
        sample = f"SELECT id FROM jobs TABLESAMPLE BERNOULLI ({2e6 / count}) WHERE name <> '' ORDER BY id"
        ids = sql(site.database_url, sample).split()[PAGE:]
        random.shuffle(ids)

        def filtered(found: int, *queries: str) -> Case:
            return Case([f"/v1/jobs?{query}" for query in queries], found)

        self.cases = {
            "get": Case([f"/v1/jobs/{job}" for job in ids], 1),
            "list, the first page": filtered(PAGE, f"limit={PAGE}"),
            "list, any page": filtered(PAGE, *(f"after={job}" for job in ids)),
            "filter, common values": filtered(
                PAGE,
                *(f"experiment=sweep-{number}" for number in range(0, 300, 30)),
                *(f"status={status}" for status in ("succeeded", "failed", "cancelled")),
                *(f"user_id={owner}" for owner in history.owners),
                *(f"cluster={cluster}" for cluster in history.clusters),
                *(f"metadata[team]=team-{number}" for number in range(4)),
                "kind=fine_tune",
            ),
            "filter, only the oldest job": filtered(
                1,
                "experiment=rare",
                "status=paused",
                f"user_id={history.rare_owner}",
                f"cluster={history.rare_cluster}",
                "metadata[ticket]=1",
            ),
            "filter, no job": filtered(0, "kind=command", "status=running", "metadata[team]=none"),
            "two common filters, no job in both": filtered(
                0, f"user_id={history.owners[0]}&cluster={history.clusters[1]}"
            ),
        }

    def script(self, *names: str) -> str:
        paths = [path for name in names for path in self.cases[name].paths[:10_000]]
        return wrk.in_turn(wrk.Request(self._client.key, path) for path in paths)

    async def measure(self) -> None:
        print(f"{self._count:,} stored jobs, one request at a time (target: p99 under 20 ms)")
        for name, case in self.cases.items():
            for path in case.paths[:30]:
                answer = self._client.http.get(path).raise_for_status().json()
                assert len(answer.get("data", [answer])) == case.found, path
            run = await self._site.load(self.script(name), connections=1, seconds=2)
            print(f"  {name:36} median {run.median_ms:6.2f} ms, p99 {run.p99_ms:6.2f} ms")
