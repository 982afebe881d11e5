"""Rates, streams, sizes and slow clients."""

import json
import select
import time
from contextlib import ExitStack

import openai
import pytest

from harness import accounting, tuneryd, wire
from harness.client import DOCUMENT, Client
from harness.serving import CHAT
from harness.waiting import until

TIMEOUT = 2
UPLOAD = {"bytes": 1, "filename": "a", "purpose": "user_data"}


@pytest.fixture(scope="module")
def strict(tmp_path_factory, postgres, s3):
    settings = {
        "TUNERY_CLIENT_TIMEOUT_SECONDS": str(TIMEOUT),
        "TUNERY_MAX_STREAMS_PER_KEY": "2",
        "TUNERY_MAX_STREAMS": "3",
        "TUNERY_TRUSTED_PROXIES": "127.0.0.1, 10.0.0.0/8",
        "RUST_LOG": "info,tuneryd=debug",
    }
    with tuneryd.apart(tmp_path_factory.mktemp("strict"), postgres, s3, **settings) as service:
        service.admin("allow-own-code", "hpc", "--yes")
        yield service


@pytest.fixture(scope="module")
def waiting_job(strict):
    """It never ends, since its cluster has no worker."""
    return accounting.command(strict.client, "true")


def until_refused(client, method="GET", path="/v1/files", **options):
    """How many requests got through, and the refusal."""
    for count in range(500):
        if (response := client.http.request(method, path, **options)).status_code == 429:
            return count, response
    pytest.fail("no request was refused")


def new_key(admin, project, role="member"):
    key = admin.post("/v1/api_keys", name="limited", role=role, project_id=project)
    return key["id"], Client(admin.url, key["value"])


def test_each_key_has_its_own_rate_and_is_told_when_to_come_back(strict):
    admin = strict.client
    project = accounting.project_id(admin.in_new_project())
    admin.post(f"/v1/projects/{project}", requests_per_minute=2, model_requests_per_minute=1)
    (key_id, client), (_, other) = new_key(admin, project), new_key(admin, project)

    count, refusal = until_refused(client)
    assert (count, refusal.json()["error"]["code"]) == (2, "rate_limit_exceeded")
    assert 1 <= int(refusal.headers["retry-after"]) <= 30 and "x-should-retry" not in refusal.headers
    assert until_refused(client, "POST", CHAT, json={})[0] == 1, "calls to models are counted apart"
    assert until_refused(other)[0] == 2

    limits = f"/v1/api_keys/{key_id}/limits"
    assert admin.post(limits, requests_per_minute=60)["model_requests_per_minute"] is None
    assert admin.get(limits)["requests_per_minute"] == 60
    count, refusal = until_refused(client)
    assert count >= 58
    time.sleep(int(refusal.headers["retry-after-ms"]) / 1000)
    assert client.http.get("/v1/files").is_success, "the wait that it names is enough"
    until_refused(client)
    assert client.openai.with_options(max_retries=1).files.list().data == []

    admin.post(limits, requests_per_minute=None)
    with pytest.raises(openai.RateLimitError, match="2 requests a minute"):
        client.openai.files.list()
    strict.admin("set-limits", project, "--requests-per-minute", "none")
    until(lambda: client.http.get("/v1/files").is_success, timeout=20)


def test_only_an_instance_admin_sets_rates(strict):
    admin, owner = strict.client, strict.client.in_new_project()
    limits = f"/v1/api_keys/{owner.every('/v1/api_keys')[0]['id']}/limits"
    assert owner.get(limits)["requests_per_minute"] is None
    owner.refusal(403, "POST", limits, json={"requests_per_minute": 5})
    admin.in_new_project().refusal(404, "GET", limits)
    assert (
        admin.refusal(400, "POST", limits, json={"requests_per_minute": 0})["param"] == "requests_per_minute"
    )


def test_open_streams_are_bounded_for_a_key_and_in_all(strict, waiting_job):
    one, other = (strict.client.with_new_key("viewer") for _ in range(2))
    with ExitStack() as streams:

        def follow(client):
            return streams.enter_context(client.http.stream("GET", f"/v1/jobs/{waiting_job}/stream"))

        opened = [follow(client) for client in (one, one, one, other, other)]
        assert [stream.status_code for stream in opened] == [200, 200, 429, 200, 429]
        assert "This key may have 2" in opened[2].text and "The service has all" in opened[4].text
        assert int(opened[2].headers["retry-after"]) > 0
        opened[0].close()
        until(lambda: follow(one).is_success, timeout=60)


@pytest.mark.parametrize("path", ["/v1/secrets", CHAT])
def test_a_body_may_be_only_so_deep_and_so_large(strict, path):
    def nested(depth):
        return '{"model": "a", "messages": [], "other": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}"

    refusal = strict.client.refusal
    for depth in 128, 100_000:
        assert "127 levels" in refusal(400, "POST", path, content=nested(depth))["message"]
    for fine in nested(127), json.dumps({"model": '\\"' + "[{" * 200, "messages": [], "other": [[]] * 200}):
        assert refusal(400, "POST", path, content=fine)["code"] != "invalid_json"
    assert refusal(413, "POST", path, content=b" " * (33 << 20))["code"] == "body_too_large"


def test_no_list_gives_a_page_of_any_size(strict):
    paged = [
        path
        for path, methods in DOCUMENT["paths"].items()
        if "{" not in path and any(p["name"] == "limit" for p in methods.get("get", {}).get("parameters", []))
    ]
    assert len(paged) > 8
    for path in paged:
        assert strict.client.refusal(400, "GET", path, params={"limit": 10_001})["param"] == "limit", path


def test_clients_that_dawdle_are_cut_off_and_steady_ones_are_not(strict, waiting_job):
    client, large = strict.client, 24 << 20
    file = client.upload(bytes(large), purpose="user_data")
    silent, half_head, quiet_stream = (wire.connect(client) for _ in range(3))
    half_head.sendall(b"GET /healthz HTTP/1.1\r\nHost: te")
    quiet_stream.sendall(wire.head(client, "GET", f"/v1/jobs/{waiting_job}/stream"))
    not_reading = wire.connect(client, receive_buffer=4096)
    not_reading.sendall(wire.head(client, "GET", f"/v1/files/{file.id}/content"))
    rounds, piece = 25, b"x" * 2048
    stopped, dripping, steady = (wire.begin_upload(client, rounds * len(piece)) for _ in range(3))

    cut_off_while_dripping = False
    for _ in range(rounds):
        steady.sendall(piece)
        cut_off_while_dripping = bool(select.select([dripping], [], [], 0)[0])
        if not cut_off_while_dripping:
            dripping.sendall(b"x")
        time.sleep(TIMEOUT / 10)
    steady.sendall(wire.FORM_END)

    status, uploaded = wire.answer(steady)
    assert (status, uploaded["bytes"]) == (200, rounds * len(piece))
    assert cut_off_while_dripping
    for connection in stopped, dripping:
        status, body = wire.answer(connection)
        assert (status, body["error"]["code"]) == (408, "request_timeout")
    assert wire.read_to_end(silent) == wire.read_to_end(half_head) == b""
    strict.api.wait_for("a connection broke off.*error writing")
    assert len(wire.read_to_end(not_reading)) < large
    client.post(f"/v1/jobs/{waiting_job}/cancel")
    assert b"event: done" in wire.read_to_end(quiet_stream)


def test_a_connection_too_many_waits_for_a_place(tmp_path, postgres, s3):
    with tuneryd.apart(tmp_path, postgres, s3, TUNERY_MAX_CONNECTIONS="2") as service:
        client = service.client
        first, second, third = connections = [wire.connect(client) for _ in range(3)]
        for connection in connections:
            connection.sendall(wire.head(client, "GET", "/v1/files"))
        assert wire.answer(first)[0] == wire.answer(second)[0] == 200
        assert not select.select([third], [], [], 1)[0]
        first.close()
        assert wire.answer(third)[0] == 200


def seen_address(client, forwarded_for):
    made = client.http.post("/v1/uploads", headers={"X-Forwarded-For": forwarded_for}, json=UPLOAD).json()
    return client.get("/v1/audit_events", target_id=made["id"])["data"][0]["address"]


def test_a_forwarded_address_is_believed_only_from_trusted_proxies(strict, client):
    assert seen_address(client, "192.0.2.7") == "127.0.0.1"
    for forwarded_for, address in {
        "192.0.2.7": "192.0.2.7",
        "198.51.100.1, 192.0.2.7:4711, 10.1.2.3": "192.0.2.7",
        "2001:db8::1": "2001:db8::1",
        "192.0.2.7, nonsense": "127.0.0.1",
    }.items():
        assert seen_address(strict.client, forwarded_for) == address
