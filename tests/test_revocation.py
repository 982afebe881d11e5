"""Access ends everywhere, also for what is open already; and a cluster's token reaches only its own work."""

import hashlib
import socket
from types import SimpleNamespace

import httpx2
import openai
import pytest

from harness import servers, tuneryd
from harness.client import DOCUMENT, Client
from harness.people import Team, delete, key_of, new_user, refused, works
from harness.scripted import Scripted, held_stream, said
from harness.serving import CHAT, question
from harness.waiting import until

LIVE_REPLICAS = "SELECT count(*) FROM attempts WHERE kind = 'serve' AND state <> 'ended'"


@pytest.fixture(scope="module")
def site(tmp_path_factory, postgres, s3, hub):
    """Two API processes. A scripted worker runs `hpc`; `idle` has had one, whose part the tests now play."""
    folder = tmp_path_factory.mktemp("revocation")
    with tuneryd.apart(folder, postgres, s3, HF_ENDPOINT=hub.url) as site:
        process, other = site.another_api()
        site.other_url, site.scripted = other.url, Scripted(folder / "scripted")
        profile, here = site.scripted.profile(backend="local"), SimpleNamespace(account=None, env={})
        site.idle_token = site.admin("add-cluster", "idle")
        with site.new_worker(here, "idle", profile, TUNERY_CLUSTER_TOKEN=site.idle_token):
            until(lambda: site.client.get("/v1/clusters/idle")["capabilities"])
        site.admin("allow-own-code", "idle", "--yes")
        with process, site.new_worker(here, profile=profile):
            yield site
            for deployment in site.client.every("/v1/deployments"):
                delete(site.client, f"/v1/deployments/{deployment['id']}")
            until(lambda: servers.sql(site.database_url, LIVE_REPLICAS) == "0")


def member_of_default(site):
    person = new_user(site.client)
    site.client.post("/v1/projects/default/members", user=person.id)
    return person


def waiting_job(client, **fields):
    return client.post("/v1/jobs", command="true", compute={"cluster": "idle", "gpus_per_node": 0}, **fields)


def as_worker(url, token, name="test.1"):
    worker = Client(url, token)
    worker.http.headers["tunery-worker"] = name
    return worker


def test_a_job_shows_who_started_it(site):
    ada, bob = member_of_default(site), member_of_default(site)
    jobs = [waiting_job(client) for client in (ada, key_of(ada), bob, site.client)]
    assert [job["user_id"] for job in jobs] == [ada.id, ada.id, bob.id, None]
    ada.post("/v1/auth/sign_out")
    assert [job["id"] for job in bob.every("/v1/jobs", user_id=ada.id)] == [jobs[1]["id"], jobs[0]["id"]]
    assert [job["id"] for job in bob.every("/v1/jobs", user_id="me")] == [jobs[2]["id"]]
    assert site.client.every("/v1/jobs", user_id="me") == []


def test_open_streams_on_another_process_end_with_their_access(site):
    admin, job, members = site.client, waiting_job(site.client)["id"], "/v1/projects/default/members"
    kept, revoked, expired = (key_of(admin) for _ in range(3))
    signed_out, removed, disabled, demoted = (member_of_default(site) for _ in range(4))
    losers = {
        revoked: "invalid_api_key",
        expired: "invalid_api_key",
        signed_out: "session_ended",
        removed: "project_not_found",
        key_of(removed): "invalid_api_key",
        disabled: "session_ended",
        key_of(disabled): "invalid_api_key",
    }
    far = {client: Client(site.other_url, client.key) for client in (kept, demoted, *losers)}
    with site.scripted.ordered("gate") as gate:
        assert said(far[kept]) == "base"
        answers = {client: held_stream(there, gate) for client, there in far.items()}
        follows = {client: there.stream(job) for client, there in far.items()}
        assert all(next(follow) for follow in follows.values())

        delete(admin, f"/v1/api_keys/{revoked.id}")
        servers.sql(site.database_url, f"UPDATE api_keys SET expires_at = now() WHERE id = '{expired.id}'")
        signed_out.post("/v1/auth/sign_out")
        delete(admin, f"{members}/{removed.id}")
        site.admin("disable-user", disabled.email)
        admin.post(f"{members}/{demoted.id}", role="viewer")

        for client, reason in losers.items():
            *_, (name, _, data) = follows[client]
            assert (name, data["error"]["code"]) == ("error", reason) and not works(far[client])
        for client, reason in (losers | {demoted: "insufficient_role"}).items():
            with pytest.raises(openai.APIError) as raised:
                next(answers[client])
            assert raised.value.code == reason
            assert far[client].http.post(CHAT, json=question()).status_code in (401, 403)
        site.scripted.wait("abandoned", len(losers) + 1)
    assert list(answers[kept])[-1].choices[0].finish_reason == "length"
    admin.post(f"/v1/jobs/{job}/cancel")
    assert [list(follows[client])[-1][0] for client in (kept, demoted)] == ["done", "done"]


def test_a_download_breaks_off_with_its_key(site):
    size, key = 32 << 20, key_of(site.client)
    file = site.client.upload(bytes(size), "zeros.bin", "user_data")
    job = waiting_job(site.client)["id"]
    with key.http.stream("GET", f"/v1/files/{file.id}/content") as download:
        # A stream that is opened after the revocation ends only once the download has noticed it.
        later = key_of(site.client)
        delete(site.client, f"/v1/api_keys/{key.id}")
        follow = later.stream(job)
        next(follow)
        delete(site.client, f"/v1/api_keys/{later.id}")
        assert list(follow)[-1][0] == "error"
        with pytest.raises(httpx2.TransportError):
            download.read()


def test_what_is_remembered_of_a_caller_is_for_one_project(site):
    ada, team = member_of_default(site), Team(site.client)
    team.add("viewer", ada)
    assert said(ada) == "base"
    ada.refusal(403, "POST", CHAT, json=question(), headers={"OpenAI-Project": team.id})


def test_a_replaced_token_works_until_its_overlap_is_over(site):
    def alive(*tokens):
        return [Client(site.other_url, token).http.get("/worker/v1/identity").is_success for token in tokens]

    first, route = site.admin("add-cluster", "rotated"), "/v1/clusters/rotated/rotate_token"
    second = site.client.http.post(route).json()["token"]
    third = site.admin("rotate-cluster-token", "rotated")
    assert alive(first, second, third) == [True] * 3
    fourth = site.client.post(route, overlap_seconds=1)["token"]
    until(lambda: alive(first, second, third, fourth) == [False, False, False, True])
    fifth = site.admin("rotate-cluster-token", "rotated", "--now")
    sixth = site.admin("rotate-cluster-token", "rotated")
    assert alive(first, fourth, fifth, sixth, site.token) == [False, False, True, True, True]
    assert refused(site.client, 400, "POST", route, overlap_seconds=10**9) == "invalid_value"


def test_a_running_worker_is_not_cut_off(site):
    site.admin("allow-own-code", "hpc", "--yes")
    site.admin("rotate-cluster-token", "hpc")
    site.client.wait(site.client.post("/v1/jobs", command="true")["id"])


def answer_pings(connection):
    """Enough HTTP/2 to keep a tunnel open for good. Gives each frame's type, and None at the end."""
    settings, ping = 4, 6
    with connection.makefile("rb") as stream:
        while stream.readline() not in (b"SM\r\n", b""):
            pass
        stream.readline()
        connection.sendall(bytes([0, 0, 0, settings, 0, 0, 0, 0, 0]))
        while head := stream.read(9):
            payload = stream.read(int.from_bytes(head[:3]))
            if head[3] == ping:
                connection.sendall(head[:4] + b"\1" + head[5:] + payload)
            yield head[3]
    yield None


def test_a_tunnel_ends_with_its_token(site):
    token, url = site.admin("add-cluster", "tunnelled"), httpx2.URL(site.other_url)
    as_worker(site.other_url, token).post("/worker/v1/sync")
    head = f"GET /worker/v1/tunnel HTTP/1.1\r\nHost: tunery\r\nAuthorization: Bearer {token}\r\n"
    head += "Tunery-Worker: test.1\r\nConnection: upgrade\r\nUpgrade: tunery-tunnel\r\n\r\n"
    with socket.create_connection((url.host, url.port), timeout=60) as tunnel:
        tunnel.sendall(head.encode())
        frames = answer_pings(tunnel)
        assert next(frames) is not None
        site.admin("rotate-cluster-token", "tunnelled", "--now")
        until(lambda: next(frames), lambda kind: kind is None, timeout=60)


def test_the_token_of_a_cluster_that_up_runs_is_not_rotated(up):
    assert refused(up.client, 409, "POST", "/v1/clusters/local/rotate_token") == "cluster_is_embedded"


def test_a_token_reaches_only_its_own_clusters_attempts_inputs_and_outputs(site):
    admin = site.client
    for job in admin.every("/v1/jobs", status="queued"):
        admin.post(f"/v1/jobs/{job['id']}/cancel")
    given, private = (admin.upload(text, "a.txt", "user_data") for text in (b"given", b"private"))
    job = waiting_job(admin, inputs={"data": {"file": given.id}})["id"]
    holder = servers.sql(site.database_url, "SELECT lease_holder FROM clusters WHERE name = 'idle'")
    own = as_worker(admin.url, site.idle_token, holder)
    # Its cluster is granted the same project, and its worker goes by the same name.
    stranger = as_worker(admin.url, site.admin("add-cluster", "stranger"), holder)

    def assignments(worker):
        return worker.post("/worker/v1/sync")["desired"]["assignments"]

    def assigned(prepares):
        [found] = until(
            lambda: [a for a in assignments(own) if a["owner_id"] == job and a["prepares"] == prepares]
        )
        return found["attempt_id"]

    ending = {
        "outcome": "completed",
        "unhealthy_nodes": [],
        "artifacts": [],
        "samples": [],
        "collected": True,
    }
    own.http.post(f"/worker/v1/attempts/{assigned(True)}/ending", json=ending).raise_for_status()
    attempt, digest = assigned(False), hashlib.sha256(b"given").hexdigest()
    blobs = f"/worker/v1/attempts/{attempt}/blobs"
    assert own.http.get(f"{blobs}/{digest}").content == b"given"
    assert refused(own, 404, "GET", f"{blobs}/{hashlib.sha256(b'private').hexdigest()}") == "blob_not_found"
    assert refused(own, 401, "GET", f"/v1/files/{private.id}/content") == "invalid_api_key"
    manifest = {"step": 1, "files": [{"path": "state", "bytes": 5, "sha256": digest}]}
    own.http.post(f"/worker/v1/attempts/{attempt}/checkpoints", json=manifest).raise_for_status()
    checkpoint = servers.sql(site.database_url, f"SELECT id FROM checkpoints WHERE job_id = '{job}'")
    assert own.post(f"/worker/v1/checkpoints/{checkpoint}/upload")["step"] == 1

    before = admin.attempts(job)
    assert assignments(stranger) == []
    bodies = {"progress": {"phase": "staging", "detail": "x"}, "checkpoints": manifest | {"step": 2}}
    bodies |= {"ending": ending, "result": "damaged"}
    routes = [route for route in DOCUMENT["paths"] if route.startswith("/worker/") and "{id}" in route]
    assert len(routes) >= 10
    for route in routes:
        path = route.format(
            id=attempt if "/attempts/" in route else checkpoint, sha256=digest, path="config.json", index=0
        )
        for method in DOCUMENT["paths"][route]:
            error = stranger.refusal(404, method, path, json=bodies.get(route.rpartition("/")[2]))
            assert error["message"].startswith("This cluster has no"), route

    stretch = {"feed": {"kind": "log", "node": 0}, "from_offset": 0, "to_offset": 3, "text": "hi\n"}
    feeds = [{"attempt_id": attempt, "stretches": [stretch]}]
    assert stranger.http.post("/worker/v1/feeds", json=feeds).json() == [{"offsets": []}]
    assert admin.attempts(job) == before and admin.log(job) == ""
    assert own.http.post("/worker/v1/feeds", json=feeds).json() == [{"offsets": [3]}]
