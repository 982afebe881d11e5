"""Plays the gateway: starts a replica, brings it weights and asks it questions."""

import hashlib
import json
from contextlib import closing, contextmanager
from http.client import HTTPConnection

import openai

from attempts import PATIENCE_SECONDS, Attempt

SECRET = "a-secret"


class Replica:
    def __init__(self, address, attempt=None):
        self.address = address
        self.attempt = attempt
        self.client = openai.OpenAI(base_url=f"http://{self.address}/v1", api_key=SECRET, max_retries=0)

    def connect(self):
        return closing(HTTPConnection(self.address, timeout=PATIENCE_SECONDS))

    def is_listening(self):
        try:
            with self.connect() as connection:
                connection.connect()
        except ConnectionError:
            return False
        return True

    def call(self, method, path, body, secret=SECRET, key=None):
        """The status and the body, parsed if it is JSON."""
        headers = {"Authorization": f"Bearer {secret}", **({"Tunery-Weights": key} if key else {})}
        with self.connect() as connection:
            connection.request(method, path, body if isinstance(body, bytes) else json.dumps(body), headers)
            response = connection.getresponse()
            text = response.read().decode()
        return response.status, json.loads(text) if "json" in response.getheader("Content-Type") else text

    def upload(self, folder):
        """Send a model's files. Returns its key and its list of files."""
        contents = {path.name: path.read_bytes() for path in sorted(folder.iterdir())}
        files = [
            {"path": name, "bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}
            for name, data in contents.items()
        ]
        key = hashlib.sha256(json.dumps(files).encode()).hexdigest()
        for name, data in contents.items():
            assert self.call("PUT", f"/weights/{key}/files/{name}", data) == (200, {})
        return key, files

    def load(self, folder):
        key, files = self.upload(folder)
        assert self.call("POST", f"/weights/{key}/load", {"files": files}) == (200, {})
        return key

    def ask(self, question, key=None, **settings):
        messages = [{"role": "user", "content": question}] if isinstance(question, str) else question
        return self.client.chat.completions.create(
            model="ft:tiny",
            messages=messages,
            extra_headers={"Tunery-Weights": key} if key else {},
            **{"temperature": 0, "max_completion_tokens": 100, **settings},
        )


@contextmanager
def serving(folder, model_dir, settings=None, **spec):
    task = {"kind": "serve", "model_dir": str(model_dir), "secret": SECRET, "idle_seconds": 3600}
    with Attempt.of_task(folder, task | (settings or {}), **spec) as attempt:
        replica = Replica(attempt.until(lambda: attempt.events("listening"))[0]["address"], attempt)
        with replica.client:
            yield replica
