"""A server that takes POST requests, and a webhook endpoint that leads to one."""

import json
import secrets
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import standardwebhooks

from harness.waiting import until
from harness.web import Page, Served

HOST = "127.0.0.2"
# What a service needs to deliver there, and to no other loopback address.
SETTINGS = {"TUNERY_OUTBOUND_ALLOW": f"{HOST}/32", "TUNERY_SECRET_KEY": "k" * 32}
ENDPOINTS = "/v1/webhook_endpoints"


@dataclass
class Request:
    method: str
    path: str
    headers: dict
    body: bytes


class Receiver(Served):
    """Keeps `requests`, and answers each with the Page that `answer` gives. With None, it hangs up."""

    def __init__(self, answer=lambda _: Page(), host=HOST, tls=None):
        self.answer, self.requests = answer, []
        self._closing = threading.Event()
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                length = int(self.headers.get("Content-Length", 0))
                headers = {name.lower(): value for name, value in self.headers.items()}
                request = Request(self.command, self.path, headers, self.rfile.read(length))
                if len(request.body) < length:
                    return
                receiver.requests.append(request)
                if page := receiver.answer(request):
                    self.send_response(page.status)
                    for name, value in {"Content-Length": len(page.body), **page.headers}.items():
                        self.send_header(name, str(value))
                    self.end_headers()
                    self.wfile.write(page.body)

            do_GET = do_POST

            def log_message(self, *_):
                pass

        class Server(ThreadingHTTPServer):
            request_queue_size = 256

        self._server = Server((host, 0), Handler)
        self.port = self._server.server_port
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://{host}:{self.port}"

    def hang(self, _):
        """An answer that never comes."""
        self._closing.wait()

    def wait(self, count=1):
        return until(lambda: list(self.requests), lambda requests: len(requests) >= count)

    def __exit__(self, *_):
        self._closing.set()
        super().__exit__()


class Endpoint:
    """Made with the stock client. Without `event_types` it asks for all."""

    def __init__(self, client, receiver, *event_types, **extras):
        self._client, self._receiver, hooks = client, receiver, client.openai.webhooks
        self._route = f"/{secrets.token_hex(4)}"
        event_types = event_types or hooks.event_types.list().data
        url = receiver.url + self._route
        made = hooks.create(name="test", url=url, event_types=event_types, extra_body=extras)
        self.id, self.secret, self.path = made.id, made.signing_secret, f"{ENDPOINTS}/{made.id}"

    def verified(self, request):
        """Its body, once two libraries have accepted the signature."""
        self._client.openai.webhooks.unwrap(request.body, request.headers, secret=self.secret)
        standardwebhooks.Webhook(self.secret).verify(request.body, request.headers)
        return json.loads(request.body)

    def received(self):
        """The events that have arrived, each once, in the order in which they happened."""
        requests = [request for request in self._receiver.requests if request.path == self._route]
        once = {request.headers["webhook-id"]: request for request in requests}
        return [self.verified(once[delivery]) for delivery in sorted(once)]

    def log(self, **filters):
        """Oldest first."""
        return self._client.every(f"{self.path}/deliveries", **filters)[::-1]

    def settled(self):
        """The log, once nothing is pending."""
        until(lambda: not self._client.get(f"{self.path}/deliveries", status="pending", limit=1)["data"])
        return self.log(limit=100)

    def story(self, subject):
        """The type and data of all the events so far about one thing."""
        self.settled()
        return [(event["type"], event["data"]) for event in self.received() if event["data"]["id"] == subject]

    def wait(self, event_type, count=1):
        """The data of all events of the type, once there are so many."""
        return until(
            lambda: [event["data"] for event in self.received() if event["type"] == event_type],
            lambda found: len(found) >= count,
        )


def add_file(client, name="notes.txt"):
    """The cheapest real event: a file that needs no reading is processed at once."""
    return client.openai.files.create(file=(name, b"notes"), purpose="user_data").id
