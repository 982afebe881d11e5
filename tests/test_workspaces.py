"""The routes of workspaces."""

import hashlib
import io
import random
import tarfile
from concurrent.futures import ThreadPoolExecutor

import pytest

BASE = "/v1/workspaces/code"


def sha256(content):
    return hashlib.sha256(content).hexdigest()


def pack(*contents):
    return b"".join(f"{sha256(content)} {len(content)}\n".encode() + content for content in contents)


def send(client, *contents):
    response = client.http.post(f"{BASE}/contents", content=pack(*contents))
    assert response.is_success, response.text
    return response.json()


def entry(path, content, **more):
    return {"path": path, "sha256": sha256(content), "bytes": len(content), **more}


def snapshot(client, files, base=BASE):
    return client.post(f"{base}/snapshots", files=[entry(*file) for file in files.items()])


def missing(client, *contents):
    return set(client.post(f"{BASE}/missing", sha256=list(map(sha256, contents)))["sha256"])


def archive(client, id="latest"):
    with tarfile.open(fileobj=io.BytesIO(client.http.get(f"{BASE}/snapshots/{id}/archive").content)) as tar:
        return {member.name: (tar.extractfile(member).read(), member.mode) for member in tar}


def test_a_snapshot_is_put_together_from_what_was_sent_in_any_requests(client):
    rng = random.Random(0)
    sizes = [0, 1, 511, 512, 513, 5 << 20, 3, 3 << 20, 2 << 20, 0, 7]
    files = {f"{'ü' * 60}/{number}": rng.randbytes(size) for number, size in enumerate(sizes)}
    contents = list(files.values())
    assert send(client, *contents[:4], b"unused") == {"files": 5, "bytes": 1030}
    assert missing(client, *contents) == set(map(sha256, contents[4:])) - {sha256(b"")}
    send(client, *contents[3:], contents[6])
    listed = [entry(path, content, executable=len(content) == 1) for path, content in files.items()]
    made = client.post(
        f"{BASE}/snapshots", files=[*listed, twin := entry("twin", contents[5], executable=False)]
    )
    assert (made["workspace"], made["file_count"], made["bytes"]) == ("code", 12, sum(sizes) + sizes[5])
    assert client.get(f"{BASE}/snapshots/latest/files")["files"] == sorted(
        [*listed, twin], key=lambda one: one["path"]
    )
    files["twin"] = contents[5]
    assert archive(client) == {path: (one, 0o755 if len(one) == 1 else 0o644) for path, one in files.items()}


def test_only_a_change_makes_a_new_snapshot(client):
    send(client, b"1", b"2")
    first = snapshot(client, {"a": b"1", "b": b"2"})
    assert snapshot(client, {"b": b"2", "a": b"1"}) == first
    second, third = snapshot(client, {}), snapshot(client, {"a": b"1", "b": b"2"})
    assert client.every(f"{BASE}/snapshots", limit=2) == [third, second, first]
    assert (archive(client, second["id"]), client.get(BASE)["latest_snapshot"]) == ({}, third["id"])
    assert client.http.delete(f"{BASE}/snapshots/latest").json()["id"] == third["id"]
    assert client.get(f"{BASE}/snapshots/latest") == second
    assert client.http.delete(BASE).json()["deleted"]
    client.refusal(404, "GET", f"{BASE}/snapshots/{first['id']}")


def test_first_pushes_at_once_make_one_workspace(client):
    send(client, b"1")
    with ThreadPoolExecutor(6) as threads:
        made = list(threads.map(lambda number: snapshot(client, {str(number): b"1"})["id"], range(6)))
    assert [one["latest_snapshot"] for one in client.every("/v1/workspaces")] == [max(made)]


@pytest.mark.parametrize(
    "body",
    [
        pack(b"text")[:-1],
        pack(b"text")[:-1] + b"!",
        pack(b"text")[:30],
        b"x" * 200,
        b"a 1\nx",
        pack(b"text") + b"\n",
    ],
)
def test_a_damaged_body_stores_nothing(client, body):
    client.refusal(400, "POST", f"{BASE}/contents", content=body)
    assert missing(client, b"text") == {sha256(b"text")}


def test_lists_that_no_folder_could_hold_are_refused(client):
    send(client, b"1")
    for paths in ["../a"], ["/a"], ["a//b"], ["a\nb"], [""], ["a", "a"], ["a", "a/b"], ["x" * 256]:
        client.refusal(
            400, "POST", f"{BASE}/snapshots", json={"files": [entry(path, b"1") for path in paths]}
        )
    for absent in entry("a", b"2"), entry("a", b"1", bytes=2):
        assert (
            client.refusal(409, "POST", f"{BASE}/snapshots", json={"files": [absent]})["code"]
            == "content_missing"
        )
    client.refusal(400, "POST", "/v1/workspaces/no spaces/snapshots", json={"files": []})
    assert client.every("/v1/workspaces") == []


def test_content_is_shared_by_a_projects_workspaces_and_by_no_other_project(up, client):
    send(client, b"secret")
    made, other = snapshot(client, {"a": b"secret"}), up.client.in_new_project()
    snapshot(client, {"b": b"secret"}, "/v1/workspaces/second")
    client.refusal(404, "GET", f"/v1/workspaces/second/snapshots/{made['id']}")
    assert missing(other, b"secret") == {sha256(b"secret")}
    other.refusal(409, "POST", f"{BASE}/snapshots", json={"files": [entry("a", b"secret")]})
    snapshot(other, {})
    for rest in "", "/files", "/archive":
        other.refusal(404, "GET", f"{BASE}/snapshots/{made['id']}{rest}")
    other.refusal(404, "DELETE", f"{BASE}/snapshots/{made['id']}")


def test_a_viewer_only_reads(client):
    snapshot(client, {})
    viewer = client.with_new_key("viewer")
    assert archive(viewer) == {}
    for route in "POST /missing", "POST /contents", "POST /snapshots", "DELETE /snapshots/latest", "DELETE ":
        method, _, rest = route.partition(" ")
        viewer.refusal(403, method, BASE + rest, json={})
