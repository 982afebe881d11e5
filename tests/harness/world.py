"""A service with no worker, and stand-ins for all that it may contact: hub, web server and replicas."""

import hashlib
import secrets
from contextlib import contextmanager
from http.cookiejar import CookieJar, DefaultCookiePolicy

import httpx2

from harness import people, receiver, tuneryd
from harness.lessons import TINY
from harness.web import Hub, Page

GATED, PAINTER, HUB_TOKEN = "tunery-tests/gated", "tunery-tests/painter", "hf_for_the_gated_model"


class Caller:
    """Lighter than a `Client`: all share their connections, and none keeps cookies."""

    def __init__(self, http, token=None, **headers):
        self._http, self.token = http, token
        self.headers = ({"Authorization": f"Bearer {token}"} if token else {}) | headers

    def request(self, method, path, headers=None, **options):
        request = self._http.build_request(method, path, headers=self.headers | (headers or {}), **options)
        response = self._http.send(request, stream=True)
        if response.status_code == 101:
            response.close()
            return httpx2.Response(101, request=request)
        response.read()
        return response

    def _json(self, method, path, **options):
        response = self.request(method, path, **options)
        assert response.is_success, f"{method} {path}: {response.text}"
        return response.json() if response.content else None

    def get(self, path):
        return self._json("GET", path)

    def post(self, path, **options):
        return self._json("POST", path, **options)


class World:
    def __init__(self, service, http, server, hub):
        self.service, self.http, self.server, self.hub = service, http, server, hub
        self.admin = self.caller(service.client.key)
        self.url = f"{server.url}/data.jsonl"

    def caller(self, token=None, **headers):
        return Caller(self.http, token, **headers)

    @property
    def name(self):
        return f"name-{secrets.token_hex(6)}"

    @property
    def email(self):
        return people.new_email()

    def answer_as_replica(self, secret):
        """Gives the address to announce. The replica that was there before is gone."""
        identity = hashlib.sha256(f"identity:{secret}".encode()).hexdigest().encode()
        reply = Page(b"{}", headers={"Content-Type": "application/json"})
        self.server.answer = lambda request: Page(identity) if request.path == "/identity" else reply
        return self.server.url.removeprefix("http://")


def publish_stand_ins(hub):
    files = {"config.json": b"{}", "model.safetensors": b"never loaded"}
    hub.publish(TINY, files)
    hub.publish(GATED, files, token=HUB_TOKEN, gated=True)
    hub.publish(PAINTER, {"model_index.json": b"{}", "unet/diffusion_pytorch_model.safetensors": b"nor this"})


@contextmanager
def open_world(folder, postgres, s3, **more):
    no_cookies = CookieJar(DefaultCookiePolicy(allowed_domains=[]))
    with Hub() as hub, receiver.Receiver() as server:
        publish_stand_ins(hub)
        settings = {"HF_ENDPOINT": hub.url, "NO_PROXY": "*", "no_proxy": "*", **receiver.SETTINGS, **more}
        settings.setdefault("TUNERY_COLD_START_SECONDS", "10")
        with (
            tuneryd.apart(folder, postgres, s3, **settings) as service,
            httpx2.Client(
                base_url=service.client.url, cookies=no_cookies, timeout=60, trust_env=False
            ) as http,
        ):
            yield World(service, http, server, hub)
