"""A proxy between the SDK and a test's service, which spoils chosen requests and notes them all."""

import http.client
import json
import re
import threading
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

import tunery
from harness import web


class Exchange(BaseHTTPRequestHandler):
    """One request. A fault is a function of this, such as those below."""

    protocol_version = "HTTP/1.1"

    def serve(self):
        self.close_connection, proxy = True, self.server.proxy
        with suppress(OSError, ValueError, http.client.HTTPException):
            self.body = self._read_body()
            line = f"{self.command} {self.path}"
            proxy.requests.append(SimpleNamespace(line=line, headers=self.headers, body=self.body))
            proxy.fault_for(line)(self)

    do_GET = do_POST = do_PUT = do_DELETE = serve

    def _read_body(self):
        if "transfer-encoding" not in self.headers:
            return self.rfile.read(int(self.headers.get("content-length", 0)))
        sizes = iter(lambda: int(self.rfile.readline(), 16), 0)
        body = b"".join(self.rfile.read(size + 2)[:-2] for size in sizes)
        self.rfile.readline()
        return body

    def ask(self):
        connection = http.client.HTTPConnection(urlsplit(self.server.proxy.upstream).netloc)
        headers = {name: value for name, value in self.headers.items() if name != "Transfer-Encoding"}
        connection.request(self.command, self.path, self.body, headers | {"Connection": "close"})
        return connection.getresponse()

    def begin(self, status, headers):
        self.send_response_only(status)
        for name, value in {**headers, "connection": "close", "transfer-encoding": "chunked"}.items():
            if name != "content-length":
                self.send_header(name, value)
        self.end_headers()

    def write(self, chunk):
        self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))

    def relay(self, most=None, change=None):
        with closing(self.ask()) as answer:
            self.begin(answer.status, dict(answer.getheaders()))
            for chunk in [change(answer.read())] if change else iter(answer.read1, b""):
                self.write(chunk[:most])
                if most is not None and (most := most - len(chunk)) <= 0:
                    return
        self.write(b"")

    def log_message(self, *_):
        pass


def drop(exchange):
    """The service never sees the request."""


def lose_answer(exchange):
    with closing(exchange.ask()) as answer:
        answer.read()


def cut_after(count):
    return lambda exchange: exchange.relay(most=count)


def altered(change):
    return lambda exchange: exchange.relay(change=change)


def preceded_by(action):
    return lambda exchange: (action(), exchange.relay())


def answer(status, body, headers=None):
    def respond(exchange):
        exchange.begin(status, headers or {})
        exchange.write(body if isinstance(body, bytes) else json.dumps(body).encode())
        exchange.write(b"")

    return respond


def refuse(status, code, headers=None):
    return answer(status, {"error": {"message": "Not now.", "code": code, "param": None}}, headers)


class Proxy(web.Served):
    def __init__(self, upstream):
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Exchange)
        self._server.proxy, self.upstream = self, upstream
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        self.requests, self._faults, self._lock = [], {}, threading.Lock()

    def spoil(self, pattern, *faults):
        """The next requests whose `METHOD /path` begins like the pattern meet these, one each."""
        self._faults[pattern] = list(faults)

    def fault_for(self, line):
        with self._lock:
            waiting = (left for pattern, left in self._faults.items() if left and re.match(pattern, line))
            return next(waiting, [Exchange.relay]).pop(0)

    def seen(self, pattern):
        return [request for request in self.requests if re.match(pattern, request.line)]


@pytest.fixture
def own_home(tmp_path_factory, monkeypatch):
    """The SDK's cache and login, apart from the developer's."""
    for name in "XDG_CACHE_HOME", "XDG_CONFIG_HOME":
        monkeypatch.setenv(name, str(tmp_path_factory.mktemp("home")))


@pytest.fixture
def pauses(monkeypatch):
    """The seconds that the SDK would have slept between its tries."""
    asked = []
    monkeypatch.setattr("tunery._http.time", SimpleNamespace(sleep=asked.append))
    return asked


@pytest.fixture
def proxy(client):
    with Proxy(client.url) as running:
        yield running


@pytest.fixture
def sdk(client, proxy, pauses):
    """`client`'s project, by way of `proxy`."""
    with tunery.Client(proxy.url, client.key) as through_proxy:
        yield through_proxy
