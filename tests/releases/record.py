"""Records this build as a release. `tests/record-release` runs it."""

import json
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import httpx2

import tiny_model
from faults.gates import Gates
from harness import backups, lessons, profiles, receiver, tuneryd
from harness.client import OPENAPI
from harness.holdings import Holdings
from harness.waiting import until
from harness.web import Hub
from harness.world import World, publish_stand_ins
from releases import FOLDER
from releases.names import public_names

BASE = "tunery-tests/released-base"
SETTINGS = {**lessons.MEMORISE, "precision": "fp32", "lora": {"rank": 4}}
# While the loss is still falling fast, so that a lost optimizer would show.
PAUSED_AT = 4


def train(client, gates):
    """A finished fine-tune, and a paused one whose checkpoint is in storage."""
    gates.order_others(through=SETTINGS["max_steps"])
    finished = client.wait(lessons.start(client, SETTINGS, model=BASE))
    gates.order_others(through=PAUSED_AT)
    paused = lessons.start(client, SETTINGS, model=BASE)
    until(lambda: PAUSED_AT in client.steps(paused))
    client.post(f"/v1/jobs/{paused}/pause")
    until(lambda: all(run["outcome"] for run in client.runs(paused)))
    until(lambda: any(each["stored"] for each in client.every(f"/v1/jobs/{paused}/checkpoints")))
    return {
        "key": client.key,
        "model": finished["fine_tuned_model"],
        "paused_job": paused,
        "losses": client.losses(finished["id"]),
    }


def hold(world):
    held = Holdings(world)
    world.admin.post(f"/v1/clusters/{held.cluster}", json={"is_default": True})
    routes = held.make_everything()
    owner = held.keys["owner"]
    # Old deliveries and invitations go by themselves.
    lasting = [route for route in routes if not route.endswith(("/deliveries", "/invitations"))]
    return {
        "key": owner.token,
        "sign_in": {"email": held.email, "password": held.password},
        "worker": held.worker.caller.headers,
        "secrets": {f"/worker/v1/attempts/{held.attempt}/secrets": {"WORD": "hush"}},
        "answers": backups.answers(owner, lasting),
    }


def fill(scratch, contents):
    """Leaves the backup and the base model in `contents`, and gives what is known about them."""
    tiny_model.build(contents / "base")
    gates, profile = Gates(scratch / "gates"), scratch / "local.toml"
    profile.write_text(profiles.toml({"env": gates.env}))
    with Hub() as hub, receiver.Receiver() as server:
        publish_stand_ins(hub)
        hub.publish(BASE, {path.name: path.read_bytes() for path in sorted((contents / "base").iterdir())})
        settings = {"HF_ENDPOINT": hub.url, **receiver.SETTINGS}
        with (
            tuneryd.standalone(scratch, "--local-profile", profile, **settings) as up,
            httpx2.Client(base_url=up.client.url, timeout=60, trust_env=False) as http,
        ):
            known = {"base": BASE, "trained": train(up.client.in_new_project(), gates)}
            known["held"] = hold(World(up, http, server, hub))
    backup = ["admin", "backup", contents / "backup", "--with-secret-key", "--data-dir", up.data_dir]
    backups.succeeds(*backup, **receiver.SETTINGS)
    return known


def main():
    record = FOLDER / backups.succeeds("--version").split()[-1]
    if record.exists():
        sys.exit(f"{record} exists. Raise the version in Cargo.toml, or remove it if it was never released.")
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory() as contents:
        known = fill(Path(scratch), Path(contents))
        record.mkdir()
        with tarfile.open(record / "backup.tar.xz", "w:xz") as archive:
            archive.add(contents, ".")
    (record / "answers.json").write_text(json.dumps(known, indent=1) + "\n")
    (record / "names.txt").write_text("".join(f"{name}\n" for name in sorted(public_names())))
    shutil.copy(OPENAPI, record / "openapi.json")
    print(f"Recorded {record}")


if __name__ == "__main__":
    main()
