"""Command jobs: the cheapest jobs that there are.

job_id = commands.start(up.client, "echo hello")
"""

import io
import tarfile
from urllib.parse import quote

from harness.waiting import until

# Runs until it is stopped. Each step is logged, and it saves and resumes when asked to.
COUNTER = """
import time
from tunery import job

step = int((job.resume_dir() / "step").read_text()) if job.resume_dir() else 0
while True:
    step += 1
    job.log(step, loss=1 / step)
    if job.should_suspend():
        with job.checkpoint(step) as folder:
            (folder / "step").write_text(str(step))
        job.suspend()
    time.sleep(0.1)
"""
CPU = {"gpus_per_node": 0, "cpus_per_node": 1}


def allow(admin, cluster):
    """Turn own code on for an attached cluster, confirming the projects that share it."""
    shared_by = admin.get(f"/v1/clusters/{cluster}")["projects"]
    return admin.post(f"/v1/clusters/{cluster}", allow_own_code=True, shared_by=shared_by)


def archive(files, mode="w:gz"):
    """A tar of `{path: text or bytes}`. A file that begins `#!` is executable."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode=mode) as tar:
        for path, content in files.items():
            data = content.encode() if isinstance(content, str) else content
            entry = tarfile.TarInfo(path)
            entry.size, entry.mode = len(data), 0o755 if data.startswith(b"#!") else 0o644
            tar.addfile(entry, io.BytesIO(data))
    return packed.getvalue()


def upload(client, content, name):
    return client.upload(content, name, purpose="user_data").id


def start(client, command, files=None, **request):
    """The job's id. `files` become its code. On the clusters of `up`, it takes an instance admin."""
    if files:
        request["code"] = upload(client, archive(files), "code.tar.gz")
    request["compute"] = {**CPU, **request.get("compute", {})}
    return client.post("/v1/jobs", command=command, **request)["id"]


def run(client, command, files=None, status="succeeded", **request):
    return client.wait(start(client, command, files, **request), status)["id"]


def until_logged(client, job_id, text):
    until(lambda: client.log(job_id), lambda log: text in log)


def artifact(client, job_id, path):
    response = client.http.get(f"/v1/jobs/{job_id}/artifacts/{quote(path)}")
    assert response.is_success, response.text
    return response.text
