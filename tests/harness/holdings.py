"""A new project with its own cluster, and one real thing of each kind, made when first asked for."""

import io
import time
from functools import cached_property
from urllib.parse import urlsplit

from PIL import Image

from harness.client import jsonl
from harness.commands import archive
from harness.lessons import LESSONS, TINY
from harness.pretend_worker import PretendWorker, content_of, delivery
from harness.scripted import adapter_files
from harness.staff import Staff
from harness.waiting import until
from harness.world import GATED, HUB_TOKEN, PAINTER


class Holdings(Staff):
    """Each text that it has made is unique, so one that turns up in an outsider's answer has leaked."""

    artifact, base_index, base_file = "model/weights", 0, "config.json"
    model_file = "adapter_config.json"

    def __init__(self, world):
        super().__init__(world)
        self.cluster = world.name
        registered = self._admin.post("/v1/clusters", json={"name": self.cluster, "projects": [self.project]})
        sharing = {"allow_own_code": True, "shared_by": [self.project]}
        self._admin.post(f"/v1/clusters/{self.cluster}", json=sharing)
        self.worker = PretendWorker(world.caller(registered["token"], **{"tunery-worker": "pretend.1"}))
        self._bytes = world.name.encode()
        self._weights = {self.artifact: self._bytes}

    def texts(self):
        return {value for value in vars(self).values() if isinstance(value, str)}

    # Data

    def _upload(self, name, content, purpose="user_data"):
        file = self._owner.post("/v1/files", data={"purpose": purpose}, files={"file": (name, content)})["id"]
        until(lambda: self._owner.get(f"/v1/files/{file}")["status"] == "processed", timeout=60)
        return file

    @cached_property
    def _records(self):
        return jsonl(LESSONS * 4).replace(b"Five", self._bytes)

    @cached_property
    def file(self):
        return self._upload("data.jsonl", self._records, "fine-tune")

    @cached_property
    def other_file(self):
        return self._upload("more.jsonl", self._records.replace(b"?", b"!"), "fine-tune")

    @cached_property
    def file_hash(self):
        return content_of(self._records)["sha256"]

    @cached_property
    def picture_file(self):
        Image.new("RGB", (64, 64)).save(picture := io.BytesIO(), "PNG")
        pictures = archive({"0.png": picture.getvalue() + self._bytes, "0.txt": "A dot"})
        return self._upload("pictures.tar.gz", pictures, "fine-tune")

    @cached_property
    def image_hash(self):
        return self._owner.get(f"/v1/files/{self.picture_file}/records")["data"][0]["image_hash"]

    @cached_property
    def upload(self):
        return self._make("/v1/uploads", filename="notes.txt", purpose="user_data", bytes=5)

    @cached_property
    def part(self):
        return self._owner.post(f"/v1/uploads/{self.upload}/parts", files={"data": b"notes"})["id"]

    def _new_secret(self, **fields):
        return self._owner.post("/v1/secrets", json={"name": self.new.name, "value": "hush", **fields})[
            "name"
        ]

    @cached_property
    def secret(self):
        return self._new_secret()

    @cached_property
    def server_secret(self):
        return self._new_secret(hosts=[urlsplit(self.new.url).netloc])

    @cached_property
    def environment(self):
        return self._make("/v1/environments", name=self.new.name, requirements="six")

    @cached_property
    def workspace(self):
        name = self.new.name
        route, files = f"/v1/workspaces/{name}", [{"path": "main.py", **content_of(self._bytes)}]
        self._owner.post(
            f"{route}/contents", content="{sha256} {bytes}\n".format(**files[0]).encode() + self._bytes
        )
        self._owner.post(f"{route}/snapshots", json={"files": files})
        return name

    @cached_property
    def snapshot(self):
        return self._owner.get(f"/v1/workspaces/{self.workspace}/snapshots/latest")["id"]

    @cached_property
    def snapshot_file(self):
        return self._owner.get(f"/v1/workspaces/{self.workspace}/snapshots/latest/files")["files"][0]

    @cached_property
    def stored_hash(self):
        return self.snapshot_file["sha256"]

    # Clusters and jobs

    @cached_property
    def silent_cluster(self):
        return self._admin.post("/v1/clusters", json={"name": self.new.name, "projects": [self.project]})[
            "name"
        ]

    @property
    def project_with_usage(self):
        return self.file and self.project

    @cached_property
    def job(self):
        """A fine-tune that has not begun."""
        return self._make("/v1/fine_tuning/jobs", model=TINY, training_file=self.file)

    @cached_property
    def paused_job(self):
        return self._make(f"/v1/jobs/{self._make('/v1/jobs', command='true')}/pause")

    @cached_property
    def running_job(self):
        self._make("/v1/secrets", name="HF_TOKEN", value=HUB_TOKEN)
        needs = {"code": self.snapshot, "secrets": {"WORD": self.secret}}
        inputs = {"data": {"file": self.file}, "base": {"model": GATED}}
        job = self._make("/v1/jobs", command="true", inputs=inputs, **needs)
        self.worker.prepare_and_start(job)
        return job

    @cached_property
    def attempt(self):
        return self.worker.assigned(self.running_job)

    @property
    def live_attempt(self):
        """Another, once the last has ended."""
        last = vars(self).get("_live")
        if not last or not self.worker.caller.request("GET", f"/worker/v1/attempts/{last}").is_success:
            self._live = self.worker.prepare_and_start(self._make("/v1/jobs", command="true"))
        return self._live

    @cached_property
    def output(self):
        return self.worker.upload(self.attempt, self._weights)[0]

    @cached_property
    def log_lines(self):
        return delivery(self.attempt, "Hello\n", kind="log", node=0)

    @cached_property
    def unsent_checkpoint(self):
        return self.worker.save(self.attempt, [self.output])

    @cached_property
    def finished_job(self):
        job = self._make("/v1/fine_tuning/jobs", model=TINY, training_file=self.file)
        attempt = self.worker.prepare_and_start(job)
        self.worker.tell(attempt, type="metrics", time=time.time(), step=1, values={"train_loss": 1.0})
        self.worker.store(self.worker.save(attempt, self.worker.upload(attempt, self._weights)))
        self.worker.finish(attempt, self._weights)
        return job

    @cached_property
    def checkpoint(self):
        return self._owner.get(f"/v1/jobs/{self.finished_job}/checkpoints")["first_id"]

    # Models

    @cached_property
    def adapter_files(self):
        return [self._upload(name, content) for name, content in adapter_files(self.project).items()]

    @cached_property
    def model(self):
        return self._make("/v1/models", files=self.adapter_files)

    def _tune(self, base, **fields):
        job = self._make("/v1/fine_tuning/jobs", model=base, **fields)
        self.worker.finish(self.worker.prepare_and_start(job), self._weights)
        return self._owner.get(f"/v1/jobs/{job}")["fine_tuned_model"]

    @cached_property
    def whole_model(self):
        return self._tune(TINY, training_file=self.file, hyperparameters={"lora": False})

    @cached_property
    def alias(self):
        """One that has been moved, and so can be rolled back."""
        earlier = self._make("/v1/models", files=self.adapter_files)
        name = self._make("/v1/model_aliases", name=f"{self.new.name}:live", model=earlier)
        return self._make(f"/v1/model_aliases/{name}", model=self.model)

    @cached_property
    def deployment(self):
        return self._make("/v1/deployments", model=TINY)

    def _serve(self, model):
        self.replica = self.worker.start(self._make("/v1/deployments", model=model, min_replicas=1))
        self.replica_secret = self.worker.caller.get(f"/worker/v1/attempts/{self.replica}")["work"]["secret"]
        self.worker.tell(
            self.replica, type="listening", address=self.new.answer_as_replica(self.replica_secret)
        )
        return model

    @cached_property
    def served_model(self):
        return self._serve(self.model)

    @cached_property
    def served_classifier(self):
        rows = "".join(f"Text {number},{'ab'[number % 2]}\n" for number in range(20))
        file = self._upload("texts.csv", f"text,label\n{rows}".encode(), "fine-tune")
        return self._serve(self._tune(TINY, training_file=file, method={"type": "text_classification"}))

    @cached_property
    def served_painter(self):
        return self._serve(
            self._tune(PAINTER, training_file=self.picture_file, method={"type": "text_to_image"})
        )

    # Webhooks

    @cached_property
    def endpoint(self):
        return self._make(
            "/v1/webhook_endpoints", name="test", url=self.new.url, event_types=["file.processed"]
        )

    @cached_property
    def delivery(self):
        log = f"/v1/webhook_endpoints/{self.endpoint}/deliveries"
        self._upload("notes.txt", b"notes")
        return until(lambda: self._owner.get(f"{log}?status=succeeded")["first_id"], timeout=60)

    def make_everything(self):
        """Gives routes whose answers then stay the same, for as long as nobody changes anything."""
        self.worker.store(self.unsent_checkpoint)
        self.worker.caller.post("/worker/v1/feeds", json=self.log_lines)
        job, project = f"/v1/jobs/{self.finished_job}", f"/v1/projects/{self.project}"
        self._owner.post(job, json={"name": 'back\\slash "é😀"'})
        assert self.delivery and self.password and self.invitation and self.deployment and self.part
        self._owner.post(f"/v1/jobs/{self.paused_job}/cancel")
        return [
            *(f"/v1/files/{self.file}/{part}" for part in ["content", "report", "records"]),
            *(job + part for part in ["", "/attempts", "/metrics", "/checkpoints"]),
            f"{job}/artifacts/{self.artifact}",
            f"/v1/jobs/{self.running_job}/logs",
            f"/v1/jobs/{self.paused_job}/artifacts",
            f"/v1/workspaces/{self.workspace}/snapshots/latest/files",
            f"/v1/models/{self.model}",
            f"/v1/model_aliases/{self.alias}",
            f"/v1/environments/{self.environment}",
            f"/v1/webhook_endpoints/{self.endpoint}/deliveries",
            f"{project}/members",
            f"{project}/invitations",
            "/v1/files",
            "/v1/secrets",
        ]
