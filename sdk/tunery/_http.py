"""Requests: their addresses, their retries, and their errors."""

from __future__ import annotations

import json
import re
import threading
import time
from contextlib import closing
from http.cookiejar import CookieJar, DefaultCookiePolicy
from typing import Any, Callable, Iterable, Mapping, TypeVar
from urllib.parse import quote

import httpx

from tunery import errors
from tunery._retries import LONGEST_RETRY_AFTER, back_off, retry_after
from tunery.config import Login

T = TypeVar("T")

ERRORS: dict[int, type[errors.ApiError]] = {
    400: errors.InvalidRequest,
    401: errors.AuthenticationFailed,
    403: errors.PermissionDenied,
    404: errors.NotFound,
    409: errors.Conflict,
    413: errors.InvalidRequest,
    422: errors.InvalidRequest,
    429: errors.RateLimited,
}
NEVER_SENT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout)
# An address that has never answered is more likely wrong than restarting.
RETRIES_BEFORE_CONTACT = 2
CONNECT_SECONDS = 10.0
# Never by way of a proxy, which could not reach it and would see the key.
LOOPBACK = re.compile(r"http://(localhost|127(\.\d+){3}|\[::1])(:\d+)?/")


class Route:
    """`Route("GET /v1/files/{id}", file_id)`. The test against the API's document reads these texts."""

    def __init__(self, template: str, *values: str) -> None:
        self.method, path = template.split(" ", 1)
        remaining = iter(values)
        self.url = (
            re.sub(r"{(\w+)}", lambda name: _escape(name[1], next(remaining)), path) if values else path
        )


def _escape(name: str, value: str) -> str:
    has_slashes = name in ("path", "model")
    # Such a segment would make it a request to another route.
    if not isinstance(value, str) or {"", ".", ".."}.intersection(
        value.split("/") if has_slashes else [value]
    ):
        raise errors.InvalidRequest(f"{value!r} is not a valid {name}.", 400, "invalid_value", name)
    return quote(value, safe="/:@" if has_slashes else ":@", errors="surrogateescape")


def read_json(response: httpx.Response) -> Any:
    try:
        return json.loads(response.read() or "null")
    except ValueError:
        raise errors.NotConfigured(
            f"The answer from {response.url.netloc.decode()} is not JSON. Check the service's address."
        ) from None


def error_from(body: Any, status: int, response: httpx.Response) -> errors.ApiError:
    detail = body.get("error") if isinstance(body, dict) else None
    if not isinstance(detail, dict) or "message" not in detail:
        location = response.headers.get("location")
        advice = f"It points to {location}; use that address." if location else "That answer is not Tunery's."
        detail = {"message": f"{response.url.netloc.decode()} answered {status}. {advice}"}
    kind = errors.ServerError if status >= 500 else ERRORS.get(status, errors.ApiError)
    request_id, wait = response.headers.get("x-request-id"), retry_after(response.headers.get("retry-after"))
    return kind(str(detail["message"]), status, detail.get("code"), detail.get("param"), request_id, wait)


def _refusal(response: httpx.Response) -> errors.ApiError:
    try:
        body = json.loads(response.read())
    except ValueError:
        body = None
    return error_from(body, response.status_code, response)


def _query(fields: Mapping[str, Any]) -> dict[str, Any]:
    flat = {}
    for name, value in fields.items():
        if isinstance(value, Mapping):
            flat.update({f"{name}[{key}]": item for key, item in value.items()})
        elif value is not None:
            flat[name] = value
    return flat


def _encode(body: Any) -> bytes:
    try:
        return json.dumps(body, separators=(",", ":"), allow_nan=False).encode()
    except (TypeError, ValueError) as error:
        raise errors.InvalidRequest(f"The request is not JSON: {error}.", 400, "invalid_value") from None


class Http:
    def __init__(
        self, login: Login, project: str | None, timeout: float, max_retries: int, progress: bool | None
    ) -> None:
        self.login, self.timeout, self.max_retries, self.progress = login, timeout, max_retries, progress
        self._credentials = {"Authorization": f"Bearer {login.api_key}"} if login.api_key else {}
        if project:
            self._credentials["OpenAI-Project"] = quote(project)
        #: Tells apart what is remembered on this machine about different services and projects.
        self.identity = (*login, project)
        self._has_answered = False
        self._pools: dict[tuple[bool, bool], httpx.Client] = {}
        self._lock = threading.Lock()

    def close(self) -> None:
        while self._pools:
            self._pools.popitem()[1].close()

    def _pool(self, url: str) -> httpx.Client:
        # Loading the certificates takes longer than most requests, and plain HTTP has no use for them.
        secure, local = not url.lower().startswith("http://"), bool(LOOPBACK.match(url))
        with self._lock:
            if (secure, local) not in self._pools:
                # Signing in must not change who this client is.
                no_cookies = CookieJar(DefaultCookiePolicy(allowed_domains=[]))
                try:
                    self._pools[secure, local] = httpx.Client(
                        verify=secure, trust_env=not local, cookies=no_cookies
                    )
                except (ImportError, OSError, ValueError, httpx.InvalidURL) as error:
                    raise errors.NotConfigured(
                        f"The environment's proxy or certificate settings cannot be used: {error}"
                    ) from error
            return self._pools[secure, local]

    def call(self, route: Route, body: Any = None, **options: Any) -> Any:
        """The answer's JSON."""
        return self.exchange(route, read_json, body=body, **options)

    def exchange(
        self,
        route: Route,
        receive: Callable[[httpx.Response], T],
        *,
        repeatable: bool = False,
        idempotency_key: str | None = None,
        max_retries: int | None = None,
        keep_open: bool = False,
        **request: Any,
    ) -> T:
        """Sends the request and receives its answer, both again if either fails and that is safe.

        It is safe if the request was never sent, was turned away, or does no harm when it is done twice.
        """
        repeatable = repeatable or route.method == "GET" or idempotency_key is not None
        retries = self.max_retries if max_retries is None else max_retries
        failures = 0
        while True:
            try:
                response = self._send(route, idempotency_key, **request)
                self._has_answered = True
                if response.is_success and keep_open:
                    return receive(response)
                with closing(response):
                    if response.is_success:
                        return receive(response)
                    refusal = _refusal(response)
            except httpx.RequestError as error:
                never_sent = isinstance(error, NEVER_SENT)
                hopeless = never_sent and not self._has_answered and failures >= RETRIES_BEFORE_CONTACT
                if failures >= retries or hopeless or not (repeatable or never_sent):
                    raise self.broken(error, in_doubt=not (repeatable or never_sent)) from error
                time.sleep(back_off(failures))
            else:
                if failures >= retries or not _worth_repeating(refusal, response, repeatable):
                    raise refusal
                time.sleep(max(refusal.retry_after or 0, back_off(failures)))
            failures += 1

    def _send(
        self,
        route: Route,
        idempotency_key: str | None,
        *,
        body: Any = None,
        query: Mapping[str, Any] | None = None,
        content: Callable[[], bytes | Iterable[bytes]] | None = None,
        headers: Mapping[str, str] | None = None,
        read_timeout: float | None = None,
        **form: Any,
    ) -> httpx.Response:
        url, headers = route.url, dict(headers or {})
        # A whole URL is a presigned one, whose host must not see the key.
        if url.startswith("/"):
            url, headers = self.login.url + url, {**headers, **self._credentials}
        if idempotency_key is not None:
            headers["Idempotency-Key"] = quote(idempotency_key, safe="/:@")
        if body is not None:
            headers["Content-Type"] = "application/json"
        pool = self._pool(url)
        request = pool.build_request(
            route.method,
            url,
            params=_query(query or {}) or None,
            headers=headers,
            content=content() if content else None if body is None else _encode(body),
            timeout=httpx.Timeout(
                self.timeout, connect=min(self.timeout, CONNECT_SECONDS), read=read_timeout or self.timeout
            ),
            **form,
        )
        return pool.send(request, stream=True)

    def broken(self, error: httpx.RequestError, *, in_doubt: bool = False) -> errors.ConnectionFailed:
        cause, host = str(error).rstrip(".") or type(error).__name__, error.request.url.netloc.decode()
        if isinstance(error, NEVER_SENT):
            return errors.ConnectionFailed(
                f"Cannot reach {host}: {cause}. Check the address, and that it is up."
            )
        advice = (
            "The request may have been carried out; look before you repeat it." if in_doubt else "Try again."
        )
        return errors.ConnectionFailed(f"The connection to {host} broke: {cause}. {advice}")


def _worth_repeating(refusal: errors.ApiError, response: httpx.Response, repeatable: bool) -> bool:
    if response.headers.get("x-should-retry") == "false" or (refusal.retry_after or 0) > LONGEST_RETRY_AFTER:
        return False
    # A 503 without a code is a proxy's, which may have passed the request on.
    turned_away = refusal.status == 429 or (refusal.status == 503 and refusal.code is not None)
    return turned_away or (repeatable and refusal.status in (408, 500, 502, 503, 504))
