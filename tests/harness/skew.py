"""Stand-ins for other releases: a binary with another runtime, and a relay that speaks a later protocol."""

import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx2

# Their keys are data, not fields.
MAPS = {"env", "inputs", "secrets", "metrics", "preflight"}


def another_build(folder):
    """tuneryd, but for one letter of a comment in the runtime that it carries."""
    source = Path(__file__).parents[2] / "runtime/tunery_runtime/supervisor.py"
    line = source.read_bytes().splitlines()[0]
    binary, path = Path(os.environ["TUNERYD"]).read_bytes(), folder / "tuneryd-next"
    assert line.startswith(b'"""') and line in binary
    path.write_bytes(binary.replace(line, line[:3] + line[3:4].swapcase() + line[4:]))
    path.chmod(0o755)
    return path


def with_new_fields(value):
    if isinstance(value, dict):
        known = {key: item if key in MAPS else with_new_fields(item) for key, item in value.items()}
        return known | {"from_a_later_release": [1]}
    return [with_new_fields(item) for item in value] if isinstance(value, list) else value


class Relay(ThreadingHTTPServer):
    """Adds a field to every object, in both directions. With a `protocol`, the worker seems to speak that."""

    protocol = None

    def __init__(self, service_url):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.http = httpx2.Client(base_url=service_url, trust_env=False, timeout=60)
        self.url, self.protocols_seen = f"http://127.0.0.1:{self.server_port}", set()
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A worker may hang up at any time."""


class _Handler(BaseHTTPRequestHandler):
    def _body(self):
        if not self.headers["transfer-encoding"]:
            return self.rfile.read(int(self.headers["content-length"] or 0))
        chunks = []
        while size := int(self.rfile.readline(), 16):
            chunks.append(self.rfile.read(size + 2)[:-2])
        self.rfile.readline()
        return b"".join(chunks)

    def _altered(self, body, headers):
        is_json = headers.get("content-type") == "application/json" and not self.path.endswith("/secrets")
        return json.dumps(with_new_fields(json.loads(body))).encode() if is_json else body

    def do_GET(self):
        headers = {name: self.headers[name] for name in ["authorization", "tunery-worker", "tunery-protocol"]}
        self.server.protocols_seen.add(headers["tunery-protocol"])
        headers["tunery-protocol"] = self.server.protocol or headers["tunery-protocol"]
        sent = self._altered(self._body(), self.headers)
        response = self.server.http.request(self.command, self.path, headers=headers, content=sent)
        body = self._altered(response.content, response.headers)
        self.send_response(response.status_code)
        self.send_header("content-length", len(body))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET

    def log_message(self, *_):
        pass
