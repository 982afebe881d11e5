"""Jobs whose every step the test itself plays, through a worker that runs nothing."""

import json
import secrets
import time

from harness import people
from harness.lessons import LESSONS, TINY
from harness.pretend_worker import PretendWorker, ending


class Stage:
    """A new project with a cluster of its own."""

    def __init__(self, world):
        self.admin = world.service.client
        self.team, self.cluster = people.Team(self.admin), f"hpc-{secrets.token_hex(2)}"
        self.client = self.admin.with_new_key("owner", project_id=self.team.id)
        token = self.admin.post("/v1/clusters", name=self.cluster, projects=[self.team.id])["token"]
        self.admin.post(f"/v1/clusters/{self.cluster}", allow_own_code=True, shared_by=[self.team.id])
        self.worker = PretendWorker(world.caller(token, **{"tunery-worker": "pretend.1"}))

    def command(self, command="true", **request):
        request["compute"] = {"cluster": self.cluster, **request.get("compute", {})}
        return self.client.post("/v1/jobs", command=command, **request)["id"]

    def fine_tune(self, records=LESSONS * 4, training_file=None, model=TINY, **request):
        request["compute"] = {"cluster": self.cluster, **request.get("compute", {})}
        file = training_file or self.client.upload(records).id
        return self.client.post("/v1/fine_tuning/jobs", model=model, training_file=file, **request)["id"]

    def attempt(self, job):
        return PlayedAttempt(self.worker, job)

    def run(self, job, **start):
        """Gets a new job through its preparation, and starts it."""
        self.attempt(job).end(preflight={})
        return self.attempt(job).start(**start)


class PlayedAttempt:
    def __init__(self, worker, job):
        self.worker, self.id, self._offsets = worker, worker.assigned(job), {}

    def report(self, what, **body):
        self.worker.caller.post(f"/worker/v1/attempts/{self.id}/{what}", json=body)

    def start(self, nodes=("n1",), script="true", **submitted):
        self.report("progress", phase="submitted", script=script, **submitted)
        self.report("progress", phase="running", nodes=list(nodes), allocated_at=time.time())
        return self

    def feed(self, text, **feed):
        key = json.dumps(feed)
        start = self._offsets.get(key, 0)
        self._offsets[key] = start + len(text.encode())
        stretch = {"feed": feed, "from_offset": start, "to_offset": self._offsets[key], "text": text}
        self.worker.caller.post("/worker/v1/feeds", json=[{"attempt_id": self.id, "stretches": [stretch]}])

    def log(self, text, node=0):
        self.feed(text, **({"kind": "launch_log"} if node is None else {"kind": "log", "node": node}))

    def steps(self, steps, values, seconds_each=2):
        """Reports `values(step)` for each, as though the last had just been made."""
        now = time.time()
        events = (
            {
                "type": "metrics",
                "time": now - (steps[-1] - step) * seconds_each,
                "step": step,
                "values": values(step),
            }
            for step in steps
        )
        self.feed("".join(json.dumps(event) + "\n" for event in events), kind="events")

    def save(self, step, files, **metrics):
        """A stored checkpoint."""
        self.report("checkpoints", step=step, files=self.worker.upload(self.id, files), metrics=metrics)
        wanted = self.worker.caller.post("/worker/v1/sync", json={"capabilities": {}})["desired"][
            "checkpoints"
        ]
        self.worker.store(max(kept["id"] for kept in wanted if kept["attempt_id"] == self.id))

    def end(self, outcome="completed", files=None, **fields):
        self.report("ending", **ending(outcome, artifacts=self.worker.upload(self.id, files or {}), **fields))
