"""Fills a project for the portal's benchmark: a year of fine-tunes, and a few jobs that have said a lot."""

import json
import math
import random
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat

from harness.lessons import LESSONS, TINY
from harness.plotted import Lab, Run
from harness.servers import sql

SPIKE_LOSS = 50
OTHER_METRICS = ["grad_norm", "learning_rate", "tokens_per_second", "epoch", "mfu", "entropy", "weight_norm"]


class History:
    """Copies of one fine-tune, with their attempts and models. The oldest alone has the rare values."""

    def __init__(self, lab: Lab, database_url: str, count: int) -> None:
        self._url = database_url
        self.owners = [lab.team.add("owner").id for _ in range(5)]
        self.clusters = [lab.cluster, lab.add_cluster()[0]]
        self.rare_owner, (self.rare_cluster, _) = lab.team.add("member").id, lab.add_cluster()
        file, compute = lab.client.upload(LESSONS * 4).id, {"cluster": lab.cluster}
        self.job = lab.client.post("/v1/fine_tuning/jobs", model=TINY, training_file=file, compute=compute)[
            "id"
        ]
        run = Run(lab, self.job)
        run.log([(step, {"train_loss": 1 / step, "total_steps": 500}) for step in range(1, 501)])
        run.finish({"model/adapter_config.json": b"{}"})
        lab.client.wait(self.job)

        def by_number(rare: str, usual: list[str]) -> str:
            return f"CASE n WHEN 1 THEN '{rare}' ELSE (ARRAY{usual})[1 + n % {len(usual)}] END"

        statuses = ["succeeded"] * 14 + ["failed"] * 2 + ["cancelled"]
        # Each owner keeps to one cluster, so that some filters, though common, have no job in common.
        clusters = [self.clusters[index % 2] for index in range(len(self.owners))]
        sql(
            self._url,
            f"""CREATE TABLE seed AS SELECT n, at,
                    'ftjob-' || lpad(to_hex(micros), 14, '0') || '0000000000' AS job,
                    {by_number("paused", statuses)} AS status,
                    {by_number(self.rare_owner, self.owners)} AS owner,
                    (SELECT id FROM clusters WHERE name = {by_number(self.rare_cluster, clusters)}) AS cluster
                FROM generate_series(1, {count}) n,
                    coalesce(now() - interval '1 hour' - interval '365 days' * (1 - n / {count}.0)) AS at,
                    int8(extract(epoch FROM at) * 1e6) AS micros""",
        )
        jobs = self._copying(
            "jobs",
            f"original.id = '{self.job}'",
            id="job",
            name="'run-' || n",
            status="seed.status",
            paused_by="CASE n WHEN 1 THEN 'pause' END",
            experiment="CASE n WHEN 1 THEN 'rare' ELSE 'sweep-' || n % 300 END",
            metadata="jsonb_build_object('ticket', n::text, 'team', 'team-' || n % 10)",
            user_id="owner",
            cluster_id="cluster",
            created_at="at",
            finished_at="CASE WHEN n > 1 THEN at + interval '30 minutes' END",
            fine_tuned_model="CASE seed.status WHEN 'succeeded' THEN original.fine_tuned_model || n END",
            last_event="0",
            idempotency_key="NULL",
        )
        ended = "at + interval '30 minutes'"
        attempts = self._copying(
            "attempts",
            f"job_id = '{self.job}'",
            id="original.id || '-' || n",
            job_id="job",
            user_id="owner",
            cluster_id="cluster",
            gpus="CASE kind WHEN 'run' THEN 8 ELSE 0 END",
            **dict.fromkeys(["created_at", "started_at"], "at"),
            **dict.fromkeys(["released_at", "ended_at"], ended),
        )
        made = f"job_id = '{self.job}' AND status = 'succeeded'"
        models = self._copying("models", made, id="original.id || n", job_id="job", created_at=ended)
        with ThreadPoolExecutor() as pool:
            list(pool.map(sql, repeat(self._url), [jobs, attempts, models]))
        sql(self._url, "DROP TABLE seed")

    def _copying(self, table: str, which: str, **changed: str) -> str:
        listing = f"""SELECT column_name FROM information_schema.columns
                      WHERE table_schema = 'public' AND table_name = '{table}' AND is_generated = 'NEVER'"""
        columns = sql(self._url, listing).split()
        values = ", ".join(changed.get(column, f"original.{column}") for column in columns)
        source = f"FROM {table} original, seed WHERE {which}"
        # The copies refer to what the original does, so checking their foreign keys would only take time.
        unchecked = "SET session_replication_role = replica"
        return f"{unchecked}; INSERT INTO {table} ({', '.join(columns)}) SELECT {values} {source}"


def spike_step(steps: int) -> int:
    return int(steps * 0.618) | 1


def with_metrics(lab: Lab, steps: int, values: int) -> tuple[str, float]:
    """A job, and the points a second at which the service took its metrics in."""
    run, rng, seconds = lab.start(name=f"{steps} steps"), random.Random(0), 0.0
    for first in range(1, steps + 1, 10_000):
        lines = []
        for step in range(first, min(first + 10_000, steps + 1)):
            loss = SPIKE_LOSS if step == spike_step(steps) else rng.random() + 2 * math.exp(-5 * step / steps)
            logged = {"train_loss": loss} | {name: rng.random() for name in OTHER_METRICS[: values - 1]}
            lines.append(json.dumps({"type": "metrics", "time": time.time(), "step": step, "values": logged}))
        started = time.perf_counter()
        run.write(lines, kind="events")
        seconds += time.perf_counter() - started
    assert run.curves(names="train_loss")["data"][0]["count"] == steps, "none may have been thinned"
    run.end()
    return run.id, steps * values / seconds


def with_log(lab: Lab, count: int) -> tuple[str, str]:
    """A job, and its last line."""
    run = lab.start(name=f"{count} lines")
    lines = [
        f"INFO trainer: line {number} of the log, which says that all is well" for number in range(count)
    ]
    run.write(lines, kind="log", node=0)
    run.end()
    return run.id, lines[-1]
