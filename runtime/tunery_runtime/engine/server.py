"""The replica's HTTP protocol (docs/run-folder.md)."""

import asyncio
import hmac
import json
import time
import traceback
from contextlib import suppress
from typing import Any, Literal

from aiohttp import web
from aiohttp.typedefs import Handler

from tunery import job
from tunery_runtime.engine.errors import ApiError
from tunery_runtime.engine.generation import Completion, Generator
from tunery_runtime.engine.reply import Reply
from tunery_runtime.engine.request import parse
from tunery_runtime.engine.weights import Weights, WeightStore

MAX_JSON_BYTES = 8 << 20
POLL_SECONDS = 0.05


class Server:
    def __init__(self, generator: Generator, store: WeightStore, base: Weights, secret: str) -> None:
        self._generator, self._store, self._base = generator, store, base
        self._authorization = f"Bearer {secret}".encode()
        self._in_flight = 0
        self._last_used = time.monotonic()
        self._closing = False

    async def serve(self, host: str, idle_seconds: float) -> Literal["idle", "suspended"]:
        app = web.Application(middlewares=[self._guard], client_max_size=MAX_JSON_BYTES)
        app.router.add_post("/v1/chat/completions", self._chat)
        app.router.add_put("/weights/{key}/files/{path:.+}", self._upload)
        app.router.add_post("/weights/{key}/load", self._load)
        runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=5)
        await runner.setup()
        site = web.TCPSite(runner, host, 0)
        await site.start()
        port = runner.addresses[0][1]
        job.listening(f"[{host}]:{port}" if ":" in host else f"{host}:{port}")

        self._last_used = time.monotonic()
        while not (suspended := job.should_suspend()):
            if not self._in_flight and time.monotonic() - self._last_used >= idle_seconds:
                break
            await asyncio.sleep(POLL_SECONDS)
        self._closing = True
        await site.stop()
        while self._in_flight:
            await asyncio.sleep(POLL_SECONDS)
        await runner.cleanup()
        return "suspended" if suspended else "idle"

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        offered = request.headers.get("Authorization", "").encode(errors="replace")
        if not hmac.compare_digest(offered, self._authorization):
            return _refusal(ApiError(401, "This replica answers only its gateway.", code="invalid_api_key"))
        if self._closing:
            return _refusal(ApiError(503, "This replica is stopping; try again.", code="replica_stopping"))
        self._in_flight += 1
        try:
            return await handler(request)
        except Exception as error:
            return _refusal(_as_api_error(error))
        finally:
            self._in_flight -= 1
            self._last_used = time.monotonic()

    async def _chat(self, http: web.Request) -> web.StreamResponse:
        request = parse(await _json_object(http))
        key = http.headers.get("Tunery-Weights")
        weights = self._base if key is None else self._store.get(key)
        async with self._generator.admit(weights, request) as completion:
            reply = Reply(request, completion)
            if not request.stream:
                text = "".join([piece async for piece in self._generator.text(completion)])
                return web.json_response(reply.whole(text))
            response = web.StreamResponse(
                headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
            )
            with suppress(ConnectionError):
                await response.prepare(http)
                await self._stream(response, completion, reply)
                await response.write_eof()
            return response

    async def _stream(self, response: web.StreamResponse, completion: Completion, reply: Reply) -> None:
        async def send(frame: object) -> None:
            await response.write(f"data: {json.dumps(frame)}\n\n".encode())

        try:
            await send(reply.chunk({"role": "assistant", "content": "", "refusal": None}))
            async for piece in self._generator.text(completion):
                await send(reply.chunk({"content": piece}))
            for chunk in reply.last_chunks():
                await send(chunk)
            await response.write(b"data: [DONE]\n\n")
        except ConnectionError:
            raise
        except Exception as error:
            # To OpenAI's client, a stream that just ends looks like a success.
            await send(_as_api_error(error).body)

    async def _upload(self, http: web.Request) -> web.Response:
        await self._store.receive(http.match_info["key"], http.match_info["path"], http.content.iter_any())
        return web.json_response({})

    async def _load(self, http: web.Request) -> web.Response:
        files = (await _json_object(http)).get("files")
        # Others may be waiting for the same weights, so a caller that leaves does not stop the load.
        await asyncio.shield(self._store.load(http.match_info["key"], files))
        return web.json_response({})


async def _json_object(http: web.Request) -> dict[str, Any]:
    try:
        body = json.loads(await http.read())
        # JSON can spell half a surrogate pair, which no tokenizer takes.
        json.dumps(body, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.") from error
    if not isinstance(body, dict):
        raise ApiError(400, "The body must be a JSON object.")
    return body


def _as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, web.HTTPException):
        return ApiError(error.status, error.text or error.reason)
    traceback.print_exception(error)
    return ApiError(500, f"The replica failed with {type(error).__name__}; its log has the details.")


def _refusal(error: ApiError) -> web.Response:
    headers = {"Retry-After": "1"} if error.status in (429, 503) else None
    return web.json_response(error.body, status=error.status, headers=headers)
