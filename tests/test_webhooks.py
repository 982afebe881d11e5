"""Webhook endpoints through the stock client, and what becomes of a delivery."""

import json
import time
from email.utils import formatdate

import openai
import pytest
import standardwebhooks

from harness import servers, tuneryd
from harness.receiver import ENDPOINTS, HOST, SETTINGS, Endpoint, Receiver, add_file
from harness.waiting import until
from harness.web import Page, self_signed

PROCESSED = "file.processed"


@pytest.fixture(scope="module")
def sender(tmp_path_factory, postgres, s3):
    """Retries at once, waits long, tidies often, trusts one certificate, and has a proxy not to be used."""
    folder = tmp_path_factory.mktemp("sender")
    tls = self_signed(folder / "known.pem", HOST)
    with Receiver() as proxy:
        settings = SETTINGS | {
            "TUNERY_WEBHOOK_RETRY_SECONDS": "0",
            "TUNERY_WEBHOOK_TIMEOUT_SECONDS": "60",
            "TUNERY_UPLOAD_IDLE_SECONDS": "1",
            "SSL_CERT_FILE": str(folder / "known.pem"),
            **dict.fromkeys(["HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"], proxy.url),
            **dict.fromkeys(["NO_PROXY", "no_proxy"], "127.0.0.1"),
        }
        with tuneryd.apart(folder, postgres, s3, **settings) as setup:
            setup.tls = tls
            setup.sql = lambda statement: servers.sql(setup.database_url, statement)
            yield setup
        assert proxy.requests == []


@pytest.fixture
def client(sender):
    return sender.client.in_new_project()


@pytest.fixture
def receiver():
    with Receiver() as running:
        yield running


def statuses(delivery):
    return [attempt["status_code"] for attempt in delivery["attempts"]]


def test_the_stock_client_manages_endpoints(sender, client, receiver):
    hooks, url = client.openai.webhooks, f"{receiver.url}/s3cret-path"
    assert {"fine_tuning.job.succeeded", PROCESSED} < set(hooks.event_types.list().data)
    made = hooks.create(name="ci", url=url, event_types=["fine_tuning.job.failed"] * 2)
    assert (made.object, made.url, made.event_types) == ("webhook_endpoint", url, ["fine_tuning.job.failed"])
    assert made.signing_secret.rstrip("=").endswith(made.signing_secret_hint.removeprefix("whsec_..."))
    shown = made.to_dict()
    del shown["signing_secret"]
    assert hooks.retrieve(made.id).to_dict() == shown
    key = made.signing_secret.removeprefix("whsec_")
    assert key not in sender.sql("SELECT encode(sealed_secret, 'escape'), e FROM webhook_endpoints e")

    sender.sql(f"UPDATE webhook_endpoints SET updated_at = 'epoch' WHERE id = '{made.id}'")
    assert hooks.update(made.id, name="ci").updated_at == 0
    changed = hooks.update(made.id, name="chat", event_types=[PROCESSED])
    assert (changed.name, changed.url, changed.event_types) == ("chat", url, [PROCESSED])
    assert changed.updated_at >= made.created_at
    other = Endpoint(client, receiver)
    assert [endpoint.id for endpoint in hooks.list(limit=1)] == [other.id, made.id]

    deleted = hooks.delete(made.id)
    assert (deleted.id, deleted.object, deleted.deleted) == (made.id, "webhook_endpoint.deleted", True)
    with pytest.raises(openai.NotFoundError):
        hooks.retrieve(made.id)
    audited = client.every("/v1/audit_events", target_id=made.id)[::-1]
    assert [event["action"].split(".")[1] for event in audited] == ["created", "changed", "deleted"]
    assert "s3cret-path" not in json.dumps(audited) + sender.api.output() and key not in json.dumps(audited)


def test_bad_endpoints_are_refused_and_their_number_is_bounded(client, receiver):
    good = {"name": "ci", "url": receiver.url, "event_types": [PROCESSED]}
    path = f"{ENDPOINTS}/{client.post(ENDPOINTS, **good)['id']}"
    for field, value in [
        ("name", ""),
        ("event_types", []),
        ("event_types", ["batch.completed"]),
        ("format", "teams"),
        ("url", "nowhere"),
        ("url", receiver.url.replace("http", "ftp")),
        ("url", receiver.url.replace("//", "//me:pw@")),
        ("url", f"{receiver.url}/{'a' * 2048}"),
    ]:
        for route in ENDPOINTS, path:
            assert client.refusal(400, "POST", route, json=good | {field: value})["param"].startswith(field)
    for _ in range(19):
        client.post(ENDPOINTS, **good)
    assert client.refusal(409, "POST", ENDPOINTS, json=good)["code"] == "too_many_webhook_endpoints"


def test_an_event_is_signed_and_goes_to_those_of_its_project_that_asked(sender, client):
    stranger = sender.client.in_new_project()
    with Receiver(tls=sender.tls) as receiver:
        wanted, unwanted = Endpoint(client, receiver, PROCESSED), Endpoint(client, receiver, "file.failed")
        foreign = Endpoint(stranger, receiver)
        file_id = add_file(client, "żółć ✓.txt")
        [delivery] = wanted.settled()
    [request] = receiver.requests
    event = client.openai.webhooks.unwrap(request.body, request.headers, secret=wanted.secret)
    assert (event.object, event.type, event.data.id) == ("event", PROCESSED, file_id)
    assert wanted.verified(request) == delivery["event"] and "żółć ✓.txt" in event.data.message
    assert (delivery["id"], delivery["status"]) == (request.headers["webhook-id"], "succeeded")
    assert unwanted.log() == foreign.log() == []
    with pytest.raises(standardwebhooks.WebhookVerificationError):
        standardwebhooks.Webhook(unwanted.secret).verify(request.body, request.headers)

    stranger.refusal(404, "GET", f"{wanted.path}/deliveries")
    stranger.refusal(404, "POST", f"{foreign.path}/deliveries/{delivery['id']}/redeliver")
    client.with_new_key("viewer").refusal(403, "GET", wanted.path)


def test_a_test_says_what_the_receiver_answered_and_is_not_repeated(client):
    with Receiver(lambda _: Page(b"no", status=500)) as receiver:
        endpoint = Endpoint(client, receiver, PROCESSED)
        result = client.openai.webhooks.test(endpoint.id, event_type="fine_tuning.job.failed")
    assert (result.object, result.status_code, result.success) == ("webhook_endpoint.test", 500, True)
    [request] = receiver.requests
    event = client.openai.webhooks.unwrap(request.body, request.headers, secret=endpoint.secret)
    assert isinstance(event, openai.types.webhooks.FineTuningJobFailedWebhookEvent) and event.data.test
    error = client.refusal(409, "POST", f"{endpoint.path}/test", json={"event_type": PROCESSED})
    assert error["code"] == "no_answer" and "refused" in error["message"]
    assert [(each["status"], statuses(each)) for each in endpoint.log()] == [
        ("failed", [500]),
        ("failed", [None]),
    ]


def test_a_rotated_secret_signs_beside_the_new_one_only_on_request_and_for_a_day(sender, client, receiver):
    def accepted(*secrets):
        hooks.test(endpoint.id, event_type=PROCESSED)
        return [accepts(secret, receiver.requests[-1]) for secret in secrets]

    def accepts(secret, request):
        endpoint.secret = secret
        try:
            return bool(endpoint.verified(request))
        except openai.InvalidWebhookSignatureError:
            return False

    def age(hours):
        change = f"old_secret_until = old_secret_until - interval '{hours} hours'"
        sender.sql(f"UPDATE webhook_endpoints SET {change} WHERE id = '{endpoint.id}'")

    hooks, endpoint = client.openai.webhooks, Endpoint(client, receiver)
    first = endpoint.secret
    second = hooks.rotate_secret(endpoint.id, keep_old_secret_active_for_24_hours=True).signing_secret
    age(23)
    assert accepted(first, second) == [True, True]
    age(2)
    assert accepted(first, second) == [False, True]
    third = hooks.rotate_secret(endpoint.id, keep_old_secret_active_for_24_hours=True).signing_secret
    fourth = hooks.rotate_secret(endpoint.id).signing_secret
    assert accepted(second, third, fourth) == [False, False, True]


def test_a_delivery_is_retried_then_given_up_and_can_be_sent_again(sender, client):
    with Receiver(lambda _: Page(b"\0\xff" + b"x" * 5000, status=500)) as receiver:
        endpoint = Endpoint(client, receiver)
        add_file(client)
        [delivery] = endpoint.settled()
        assert (delivery["status"], statuses(delivery)) == ("failed", [500] * 13)
        assert delivery["attempts"][0]["response"] == "\ufffd\ufffd" + "x" * 1022
        redeliver = f"{endpoint.path}/deliveries/{delivery['id']}/redeliver"
        assert client.post(redeliver)["status"] == "pending"
        endpoint.settled()
        receiver.answer = lambda _: Page(status=204)
        client.post(redeliver)
        [delivery] = endpoint.settled()
    assert (delivery["status"], statuses(delivery)) == ("succeeded", [500] * 19 + [204])
    assert len(receiver.requests) == 27
    assert len({(request.headers["webhook-id"], request.body) for request in receiver.requests}) == 1


def test_the_log_is_kept_for_thirty_days(sender, client, receiver):
    endpoint = Endpoint(client, receiver)
    add_file(client), add_file(client)
    old, recent = endpoint.settled()
    for delivery, days in (recent, 29), (old, 31):
        change = f"updated_at = now() - interval '{days} days'"
        sender.sql(f"UPDATE webhook_deliveries SET {change} WHERE id = '{delivery['id']}'")
    assert until(endpoint.log, lambda log: len(log) < 2) == [recent]


@pytest.mark.parametrize("as_date, seconds", [(False, 10**9), (True, 1800)])
def test_retry_after_holds_the_endpoint_back_for_an_hour_at_most(client, receiver, as_date, seconds):
    def refuse(_):
        asked = formatdate(time.time() + seconds, usegmt=True) if as_date else seconds
        return Page(status=429, headers={"Retry-After": asked})

    with Receiver(refuse) as busy:
        held, witness = Endpoint(client, busy), Endpoint(client, receiver)
        add_file(client)
        [delivery] = until(held.log, lambda log: log[0]["attempts"])
        wait = delivery["next_attempt_at"] - delivery["attempts"][0]["created_at"]
        assert wait == pytest.approx(min(seconds, 3600), abs=300)
        add_file(client)
        witness.settled()
        assert [statuses(delivery) for delivery in held.log()] == [[429], []] and len(busy.requests) == 1

        busy.answer = lambda _: Page()
        client.post(f"{held.path}/deliveries/{delivery['id']}/redeliver")
        assert [statuses(delivery) for delivery in held.settled()] == [[429, 200], [200]]


def test_a_410_turns_the_endpoint_off_and_what_was_pending_waits_for_it(client, receiver):
    with Receiver(lambda _: Page(status=410)) as gone:
        endpoint = Endpoint(client, gone)
        first = add_file(client)
        until(lambda: not client.get(endpoint.path)["enabled"])
    add_file(client)
    [delivery] = endpoint.log()
    client.refusal(409, "POST", f"{endpoint.path}/deliveries/{delivery['id']}/redeliver")
    client.post(endpoint.path, url=receiver.url, enabled=True)
    assert [statuses(delivery) for delivery in endpoint.settled()] == [[410, 200]]
    assert endpoint.verified(receiver.requests[0])["data"]["id"] == first


def test_in_slacks_format_a_users_text_stays_text(client, receiver):
    endpoint = Endpoint(client, receiver, format="slack")
    file_id = add_file(client, "<!channel> & @here [pay](elsewhere) *now*")
    message = endpoint.verified(receiver.wait()[0])
    shown = "&lt;!channel&gt; &amp; @\u200bhere [pay]\u200b(elsewhere) *now*"
    assert message["text"] == f"{shown} ({file_id}) is ready."
    assert message["mrkdwn"] is message["unfurl_links"] is False


def test_receivers_that_hang_delay_nobody_and_hold_no_connection_to_the_database(sender, client, receiver):
    """They hold more requests than the service has connections, and each has a backlog."""
    others = [sender.client.in_new_project() for _ in range(2)]
    with Receiver() as slow:
        slow.answer = slow.hang
        stuck = [(project, Endpoint(project, slow)) for project in [client, *others] for _ in range(5)]
        for project in [client, *others] * 5:
            add_file(project)
        slow.wait(3 * 16)
        prompt = Endpoint(client, receiver)
        files = [add_file(client) for _ in range(10)]
        assert [event["id"] for event in prompt.wait("file.processed", 10)] == files
        waiting = [request.path for request in slow.requests]
        assert len(set(waiting)) == len(stuck) and max(map(waiting.count, waiting)) <= 4
        assert len(waiting) <= 3 * (16 + 5)

        # A claim lasts for as long as its request, so that no other process repeats that meanwhile.
        claim = stuck[0][1].log()[0]
        until(lambda: stuck[0][1].log()[0]["next_attempt_at"] > claim["next_attempt_at"])
        assert len({request.headers["webhook-id"] for request in slow.requests}) == len(slow.requests)
        for project, endpoint in stuck:
            project.openai.webhooks.delete(endpoint.id)


def test_no_address_that_is_not_allowed_is_accepted_redirected_to_or_connected_to(sender, client):
    with Receiver(host="127.0.0.1") as private, Receiver() as receiver:
        receiver.answer = lambda _: Page(status=307, headers={"Location": f"{receiver.url}/moved"})
        endpoint = Endpoint(client, receiver)
        for host in ["127.0.0.1", "2130706433", "[::ffff:127.0.0.1]", "localhost"]:
            for scheme, route in ("http", ENDPOINTS), ("https", ENDPOINTS), ("https", endpoint.path):
                body = {"name": "ci", "url": f"{scheme}://{host}:{private.port}/", "event_types": [PROCESSED]}
                error = client.refusal(400, "POST", route, json=body)
                assert (error["code"], error["param"]) == ("address_not_allowed", "url")

        add_file(client)
        assert set(statuses(endpoint.settled()[0])) == {307}
        assert "/moved" not in [request.path for request in receiver.requests]

        # As when a name has come to mean another address, or the operator has closed a range.
        for host in "localhost", "127.0.0.1":
            url = f"http://{host}:{private.port}/"
            sender.sql(f"UPDATE webhook_endpoints SET url = '{url}' WHERE id = '{endpoint.id}'")
            add_file(client)
            assert "TUNERY_OUTBOUND_ALLOW" in endpoint.settled()[-1]["attempts"][0]["error"]
        assert private.requests == []


def test_a_certificate_that_is_not_trusted_gets_nothing(client, tmp_path):
    with Receiver(tls=self_signed(tmp_path / "unknown.pem", HOST)) as stranger:
        test = f"{Endpoint(client, stranger).path}/test"
        assert "certificate" in client.refusal(409, "POST", test, json={"event_type": PROCESSED})["message"]
        assert stranger.requests == []
