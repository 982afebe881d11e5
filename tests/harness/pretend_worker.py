"""A worker that speaks the protocol and runs nothing: the cheapest way to a job in any state."""

import hashlib
import json
import time

from harness.waiting import until


def content_of(data):
    return {"sha256": hashlib.sha256(data).hexdigest(), "bytes": len(data)}


def ending(outcome="completed", **fields):
    return {
        "outcome": outcome,
        "collected": True,
        "artifacts": [],
        "samples": [],
        "unhealthy_nodes": [],
    } | fields


def delivery(attempt, text, **feed):
    """The beginning of a feed."""
    stretch = {"feed": feed, "from_offset": 0, "to_offset": len(text), "text": text}
    return [{"attempt_id": attempt, "stretches": [stretch]}]


class PretendWorker:
    def __init__(self, caller):
        self.caller = caller
        self._desired()

    def _desired(self):
        return self.caller.post("/worker/v1/sync", json={"capabilities": {}})["desired"]

    def _report(self, attempt, what, body):
        self.caller.post(f"/worker/v1/attempts/{attempt}/{what}", json=body)

    def live_attempts(self, owner):
        """Of a job or a deployment."""
        return [one["attempt_id"] for one in self._desired()["assignments"] if one["owner_id"] == owner]

    def assigned(self, owner):
        return until(lambda: self.live_attempts(owner), timeout=60)[0]

    def start(self, owner):
        attempt = self.assigned(owner)
        self._report(attempt, "progress", {"phase": "submitted", "script": "true"})
        self._report(attempt, "progress", {"phase": "running", "nodes": ["n1"], "allocated_at": time.time()})
        return attempt

    def prepare_and_start(self, job):
        self._report(self.assigned(job), "ending", ending(preflight={}))
        return self.start(job)

    def tell(self, attempt, **event):
        self.caller.post("/worker/v1/feeds", json=delivery(attempt, json.dumps(event) + "\n", kind="events"))

    def upload(self, attempt, files):
        route = f"/worker/v1/attempts/{attempt}/blobs"
        return [{"path": path, **self.caller.post(route, content=data)} for path, data in files.items()]

    def save(self, attempt, uploaded):
        """A checkpoint that still counts as being on the cluster alone."""
        self._report(attempt, "checkpoints", {"step": 1, "files": uploaded})
        return next(kept["id"] for kept in self._desired()["checkpoints"] if kept["attempt_id"] == attempt)

    def store(self, checkpoint):
        self.caller.post(f"/worker/v1/checkpoints/{checkpoint}/result", json="stored")

    def finish(self, attempt, files):
        self._report(attempt, "ending", ending(artifacts=self.upload(attempt, files)))
