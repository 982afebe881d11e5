"""A replica with no engine, behind the real gateway: it answers all four routes, at a test's pace."""

import base64
import hashlib
import io
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from PIL import Image

from harness.web import Served

SCORES = {"delivery": 0.025, "<b>refund</b>": 0.975}


def png(colour):
    Image.new("RGB", (64, 64), colour).save(picture := io.BytesIO(), "PNG")
    return picture.getvalue()


class StandInReplica(Served):
    """Says "tuned" or "base", waits for `gate`, and repeats the question. `asked` has each request's body.

    With a `refusal`, which is an error's fields, it answers 400 instead.
    """

    def __init__(self):
        self.asked, self.gate, self.dies, self.refusal = [], threading.Event(), False, None
        self.gate.set()
        replica = self

        class Handler(BaseHTTPRequestHandler):
            def begin(self, content_type, status=200):
                self.send_response(status)
                self.send_header("Content-Type", content_type)
                self.end_headers()

            def do_GET(self):
                self.begin("text/plain")
                self.wfile.write(replica._identity)

            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                replica.asked.append(body)
                if replica.refusal:
                    self.begin("application/json", 400)
                    self.wfile.write(json.dumps({"error": replica.refusal}).encode())
                    return
                who = "tuned" if "tunery-weights" in self.headers else "base"
                if not body.get("stream"):
                    self.begin("application/json")
                    self.wfile.write(json.dumps({"data": [whole_answer(self.path, who)]}).encode())
                    return
                self.begin("text/event-stream")
                for frame in replica._frames(body, who):
                    self.wfile.write(f"data: {frame}\n\n".encode())

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        # Clients leave in mid-stream on purpose.
        self._server.handle_error = lambda *_: None

    def _frames(self, body, who):
        def chunk(text, **more):
            said = {"delta": {"content": text}} if "messages" in body else {"text": text}
            return json.dumps({"choices": [{"index": 0, **said, **more}]})

        yield chunk(who)
        self.gate.wait()
        if not self.dies:
            yield chunk(
                f" heard {body.get('prompt') or body['messages'][-1]['content']}", finish_reason="stop"
            )
            yield json.dumps({"choices": [], "usage": {"completion_tokens": 2}})
            yield "[DONE]"

    def take_over(self, worker, deployment):
        """Becomes the replica that the deployment is waiting for."""
        attempt = worker.start(deployment)
        secret = worker.caller.get(f"/worker/v1/attempts/{attempt}")["work"]["secret"]
        self._identity = hashlib.sha256(f"identity:{secret}".encode()).hexdigest().encode()
        worker.tell(attempt, type="listening", address=f"127.0.0.1:{self._server.server_port}")

    def __exit__(self, *_):
        self.gate.set()
        super().__exit__()


def whole_answer(route, who):
    if route == "/v1/classifications":
        return {"label": max(SCORES, key=SCORES.get), "scores": SCORES}
    return {"b64_json": base64.b64encode(png("teal" if who == "tuned" else "silver")).decode()}
