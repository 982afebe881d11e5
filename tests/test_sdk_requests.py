"""The SDK's retries, errors and lists, against the real service."""

import pytest

import tunery
from harness import flaky
from harness.lessons import TINY
from harness.ports import free_port
from tunery import _paging

pytestmark = pytest.mark.usefixtures("own_home")


def test_a_job_whose_answers_were_lost_is_made_once(sdk, proxy):
    file = sdk.files.create(b'{"text": "Hello"}\n' * 20, "texts.jsonl")
    fields = {"model": TINY, "training_file": file.id, "method": {"type": "pretraining"}}
    proxy.spoil(
        "POST /v1/fine_tuning/jobs", flaky.lose_answer, flaky.cut_after(9), flaky.answer(504, b"Late")
    )
    job = sdk.fine_tuning.create(**fields).cancel()
    assert len(proxy.seen("POST /v1/fine_tuning/jobs")) == 4
    assert [found.id for found in sdk.jobs.list()] == [job.id]

    mine = [
        sdk.fine_tuning.create(**fields, idempotency_key="één", metadata={"a b": "c&d"}).cancel()
        for _ in "12"
    ]
    assert (
        [found.id for found in sdk.fine_tuning.list(metadata={"a b": "c&d"})] == [mine[0].id] == [mine[1].id]
    )
    with pytest.raises(tunery.Conflict) as caught:
        sdk.fine_tuning.create(**fields, idempotency_key="één")
    assert caught.value.code == "idempotency_key_reused"
    with pytest.raises(tunery.JobFailed, match="was cancelled"):
        job.wait()


@pytest.mark.parametrize(
    "fault", [flaky.lose_answer, flaky.answer(503, b"<html>"), flaky.refuse(500, "internal_error")]
)
def test_what_may_have_been_done_is_not_repeated(sdk, proxy, fault):
    proxy.spoil("POST /v1/api_keys", fault)
    with pytest.raises(
        (tunery.ConnectionFailed, tunery.ServerError), match=r"carried out|not Tunery's|Not now"
    ):
        sdk.api_keys.create(name="once")
    assert len(proxy.seen("POST")) == 1


def test_what_was_turned_away_is_repeated_after_the_time_asked_for(sdk, proxy, pauses):
    later = flaky.refuse(429, "rate_limit_exceeded", {"Retry-After": "7"})
    proxy.spoil("POST /v1/api_keys", later, flaky.refuse(503, "database_unavailable"))
    assert sdk.api_keys.create(name="once").value
    assert pauses[0] == 7 > pauses[1] > 0


@pytest.mark.parametrize("headers", [{"x-should-retry": "false"}, {"Retry-After": "3600"}])
def test_a_refusal_that_will_last_is_raised_at_once(sdk, proxy, pauses, headers):
    proxy.spoil("GET", flaky.refuse(429, "insufficient_quota", headers))
    with pytest.raises(tunery.RateLimited):
        sdk.files.list().first()
    assert pauses == []


def test_retries_end(sdk, proxy, pauses):
    proxy.spoil("GET", *[flaky.drop] * 20)
    with pytest.raises(tunery.ConnectionFailed):
        sdk.files.list().first()
    assert len(proxy.requests) == 7
    assert pauses[-1] > pauses[0]


def test_a_wrong_address_is_told_soon(sdk, proxy, pauses):
    with pytest.raises(tunery.ConnectionFailed, match=r"Cannot reach 127\.0\.0\.1"):
        tunery.Client(f"http://127.0.0.1:{free_port()}", "sk").secrets.delete("any")
    assert len(pauses) == 2
    proxy.spoil(
        "GET", flaky.answer(200, b"<html>"), flaky.answer(308, b"Moved", {"Location": proxy.upstream})
    )
    with pytest.raises(tunery.NotConfigured, match="not JSON"):
        sdk.files.get("any")
    with pytest.raises(tunery.ApiError, match=proxy.upstream):
        sdk.files.get("any")


def test_errors_are_typed_and_carry_code_param_and_request_id(sdk):
    with pytest.raises(tunery.InvalidRequest) as caught:
        sdk.secrets.create(name="no spaces", value="x")
    assert (caught.value.status, caught.value.code, caught.value.param) == (400, "invalid_value", "name")
    assert caught.value.request_id
    assert str(caught.value) == caught.value.message
    with pytest.raises(tunery.AuthenticationFailed):
        tunery.Client(sdk.url, "sk-wrong").files.get("any")
    viewer = tunery.Client(sdk.url, sdk.api_keys.create(name="reader", role="viewer").value)
    with pytest.raises(tunery.PermissionDenied):
        viewer.files.create(b"x", "x")
    with pytest.raises(tunery.InvalidRequest, match="not JSON"):
        sdk.secrets.create(name="nan", value=float("nan"))


def test_an_id_never_changes_the_route(sdk, proxy):
    for odd in "a/report", "a?b", "a#b", "%2e%2e", "é", "{id}":
        with pytest.raises(tunery.NotFound) as caught:
            sdk.files.get(odd)
        assert odd in caught.value.message
    for odd in "", "..", None:
        with pytest.raises(tunery.InvalidRequest):
            sdk.workspaces.delete_snapshot("code", odd)
    assert not proxy.seen("DELETE")


def test_lists_fetch_their_pages_as_they_are_read(sdk, proxy, monkeypatch):
    monkeypatch.setattr(_paging, "PAGE_SIZE", 2)
    ids = [sdk.files.create(b"x", "x", purpose="user_data").id for _ in range(5)]
    files = sdk.files.list(order="asc")
    assert (next(iter(files)).id, len(proxy.seen("GET"))) == (ids[0], 1)
    proxy.spoil("GET .*after", flaky.cut_after(20))
    assert [file.id for file in files] == ids
    assert [file.id for file in sdk.files.list(order="asc", after=ids[0], limit=3)] == ids[1:4]
    assert sdk.files.list(purpose="fine-tune").first() is None


def test_the_client_finds_its_service_in_the_login_and_passes_by_a_proxy_for_loopback(
    client, proxy, monkeypatch
):
    for name in "TUNERY_URL", "TUNERY_API_KEY", "no_proxy", "NO_PROXY":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", proxy.url)
    tunery.config.save_login(f"{client.url}/v1", client.key)
    with tunery.Client() as stored:
        assert stored.request("get", "/v1/files", query={"limit": 1})["data"] == []
    assert proxy.requests == []
