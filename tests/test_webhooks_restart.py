"""Deliveries by services of their own: killed, impatient, or restarted under another key."""

import json
import signal
import threading

import httpx2

from harness import tuneryd
from harness.client import Client
from harness.receiver import ENDPOINTS, SETTINGS, Endpoint, Receiver, add_file
from harness.waiting import until
from harness.web import Page

EVENTS = 1000


def serve(folder, database_url, **settings):
    storage = (folder / "objects").as_uri()
    return tuneryd.api_process(
        folder, ["serve"], DATABASE_URL=database_url, TUNERY_STORAGE_URL=storage, **settings
    )


class Flaky(Receiver):
    """Fails the first try of two events in five, in two ways. While it `hangs`, it answers nothing."""

    def __init__(self):
        super().__init__(self._answer)
        self.hangs, self.held, self.accepted = False, [], {}
        self._seen, self._lock = set(), threading.Lock()

    def _answer(self, request):
        delivery = request.headers["webhook-id"]
        if self.hangs:
            self.held.append(delivery)
            return self.hang(request)
        with self._lock:
            turn = None if delivery in self._seen else len(self._seen) % 5
            self._seen.add(delivery)
        if turn in (0, 1):
            return Page(status=503) if turn else None
        self.accepted[delivery] = request
        return Page()


def test_a_thousand_events_to_a_flaky_receiver_all_arrive_across_kill_9(tmp_path, postgres):
    def add_files(count):
        form = {"data": {"purpose": "user_data"}, "files": {"file": ("notes.txt", b"notes")}}
        with httpx2.Client(base_url=client.url, headers=client.http.headers, trust_env=False) as unchecked:
            return [unchecked.post("/v1/files", timeout=60, **form).json()["id"] for _ in range(count)]

    api, client = serve(tmp_path, postgres.new_database(), TUNERY_WEBHOOK_RETRY_SECONDS="1", **SETTINGS)
    with api, Flaky() as receiver:
        endpoint = Endpoint(client, receiver, "file.processed")
        files = add_files(300)
        receiver.hangs = True
        files += add_files(100)
        until(lambda: receiver.held)
        api.stop(signal.SIGKILL)
        # Some have arrived, some are on their way, and some have not been tried.
        assert 0 < len(receiver.accepted) <= 300 and len(receiver.held) < 100
        receiver.hangs = False
        api.start()
        files += add_files(EVENTS - len(files))
        until(lambda: not client.get(f"{endpoint.path}/deliveries", status="pending", limit=1)["data"])
        assert endpoint.log(status="failed") == []

    events = [endpoint.verified(request) for request in receiver.accepted.values()]
    assert sorted(event["data"]["id"] for event in events) == files and len(set(files)) == EVENTS
    assert set(receiver.held) <= set(receiver.accepted)


def test_a_receiver_that_never_answers_is_given_a_limited_time(tmp_path, postgres):
    api, client = serve(tmp_path, postgres.new_database(), TUNERY_WEBHOOK_TIMEOUT_SECONDS="1", **SETTINGS)
    with api, Receiver() as receiver:
        receiver.answer = receiver.hang
        endpoint = Endpoint(client, receiver)
        add_file(client)
        [delivery] = until(endpoint.log, lambda log: log[0]["attempts"])
    assert delivery["status"] == "pending" and "timed out" in delivery["attempts"][0]["error"]


def test_serve_needs_its_key_and_the_same_one_as_before(tmp_path, postgres):
    database_url, admin = postgres.new_database(), {"TUNERY_ADMIN_KEY": "sk-the-same-for-each-start"}

    def started(**settings):
        api, client = serve(tmp_path, database_url, **admin, **SETTINGS | settings)
        return api, Client(client.url, admin["TUNERY_ADMIN_KEY"])

    with Receiver() as receiver:
        api, client = started()
        with api:
            path = Endpoint(client, receiver).path
        api, client = started(TUNERY_SECRET_KEY="another" * 5)
        with api:
            add_file(client)
            [delivery] = until(lambda: client.every(f"{path}/deliveries"), lambda log: log[0]["attempts"])
            assert "Rotate it" in delivery["attempts"][0]["error"] and delivery["status"] == "pending"
            assert delivery["next_attempt_at"] >= delivery["attempts"][0]["created_at"] + 4
            secret = client.post(f"{path}/rotate_secret", keep_old_secret_active_for_24_hours=True)
            client.post(f"{path}/deliveries/{delivery['id']}/redeliver")
            request = receiver.wait()[0]
            client.openai.webhooks.unwrap(request.body, request.headers, secret=secret["signing_secret"])
            assert json.loads(request.body) == delivery["event"]
        api, client = serve(tmp_path, postgres.new_database(), TUNERY_OUTBOUND_ALLOW="127.0.0.2/32")
        with api:
            body = {"name": "ci", "url": receiver.url, "event_types": ["file.failed"]}
            assert "TUNERY_SECRET_KEY" in client.refusal(409, "POST", ENDPOINTS, json=body)["message"]
