"""What the tests of usage, audit and limits have in common."""

import hashlib
import json
import shlex
import sys


def project_id(client):
    """Of a key that is no instance admin's."""
    [only] = client.every("/v1/projects")
    return only["id"]


def total(client, **filters):
    [row] = client.every("/v1/usage", group_by="", **filters) or [None]
    return row


def stored(client):
    return (total(client) or {}).get("stored_bytes", 0)


def command(client, text, **fields):
    return client.post("/v1/jobs", command=text, **fields)["id"]


def python(client, source, **fields):
    return command(client, f"{shlex.quote(sys.executable)} -S -c {shlex.quote(source)}", **fields)


def pack(content):
    return f"{hashlib.sha256(content).hexdigest()} {len(content)}\n".encode() + content


def snapshot(client, workspace, content):
    client.http.post(f"/v1/workspaces/{workspace}/contents", content=pack(content)).raise_for_status()
    listed = {"path": "file", "sha256": hashlib.sha256(content).hexdigest(), "bytes": len(content)}
    return client.post(f"/v1/workspaces/{workspace}/snapshots", files=[listed])["id"]


def open_to_own_code(admin, *clients):
    """Gives the cluster `hpc` to these clients' projects as well, with own code allowed."""
    added = [project_id(client) for client in clients]
    sharing = admin.get("/v1/clusters/hpc")["projects"] + added
    admin.post("/v1/clusters/hpc", grant=added, allow_own_code=True, shared_by=sharing)


def whole_audit_log(client):
    return json.dumps(client.every("/v1/audit_events"))
