"""Jobs whose metrics, telemetry and logs are whatever a test says, sent the way that a worker sends them."""

import json
import re
import secrets
import time

from harness.people import Team
from harness.pretend_worker import PretendWorker, ending
from harness.world import Caller

LINES_A_DELIVERY = 2000


class Lab:
    """A new project, and a cluster whose worker is pretended."""

    def __init__(self, admin):
        self.admin, self.team = admin, Team(admin)
        self.client = admin.with_new_key("owner", project_id=self.team.id)
        self.cluster, token = self.add_cluster()
        self.link = Caller(admin.http, token, **{"tunery-worker": "pretend.1"})
        self.worker = PretendWorker(self.link)

    def add_cluster(self):
        name = f"cluster-{secrets.token_hex(3)}"
        token = self.admin.post("/v1/clusters", name=name, projects=[self.team.id])["token"]
        self.admin.post(f"/v1/clusters/{name}", allow_own_code=True, shared_by=[self.team.id])
        return name, token

    def submit(self, client=None, **fields):
        fields = {"command": "python train.py", "compute": {"cluster": self.cluster}} | fields
        return (client or self.client).post("/v1/jobs", **fields)["id"]

    def start(self, **fields):
        return Run(self, self.submit(**fields))


class Run:
    def __init__(self, lab, job):
        self._lab, self.id, self._offsets = lab, job, {}
        self._attempt = lab.worker.prepare_and_start(job)

    def write(self, lines, **feed):
        key = tuple(feed.values())
        for first in range(0, len(lines), LINES_A_DELIVERY):
            text, start = "\n".join(lines[first : first + LINES_A_DELIVERY]) + "\n", self._offsets.get(key, 0)
            self._offsets[key] = end = start + len(text.encode())
            stretch = {"feed": feed, "from_offset": start, "to_offset": end, "text": text}
            delivery = {"attempt_id": self._attempt, "stretches": [stretch]}
            assert self._lab.link.post("/worker/v1/feeds", json=[delivery]) == [{"offsets": [end]}]

    def log(self, steps):
        """`steps` are pairs of a step and its values."""
        event = {"type": "metrics", "time": time.time()}
        self.write(
            [json.dumps({**event, "step": step, "values": values}) for step, values in steps], kind="events"
        )

    def sample(self, node, samples):
        self.write([json.dumps(sample) for sample in samples], kind="telemetry", node=node)

    def end(self, outcome="completed", **fields):
        self._lab.link.post(f"/worker/v1/attempts/{self._attempt}/ending", json=ending(outcome, **fields))

    def finish(self, files):
        self._lab.worker.finish(self._attempt, files)

    def preempt(self):
        """The next attempt begins. The job goes back to just before the first step that it logs."""
        self.end("preempted")
        self._attempt, self._offsets = self._lab.worker.start(self.id), {}

    def curves(self, **query):
        return self._lab.client.get(f"/v1/jobs/{self.id}/curves", **query)


def point_at_peak(chart):
    """Moves the mouse to the highest point of a chart's first line, as it is drawn, and gives its place."""
    plot = chart.locator(".chart-plot")
    plot.scroll_into_view_if_needed()
    path = chart.locator(".chart-raw").first.get_attribute("d")
    y, x = min((float(y), float(x)) for x, y in re.findall(r"([\d.]+),([\d.]+)", path))
    box = plot.bounding_box()
    chart.page.mouse.move(*(place := (box["x"] + x, box["y"] + y)))
    return place
