"""Calls to models. Settings go to the engine as they are, which refuses those that it cannot honour."""

from __future__ import annotations

import base64
import json
import os
import time
from contextlib import closing
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping, Sequence, TypeVar, Union

import httpx

from tunery._api import Routes
from tunery._http import Route, error_from, read_json
from tunery._local import AnyPath, replacing
from tunery._resource import Untyped
from tunery._retries import Deadline
from tunery._sse import frames
from tunery.errors import ConnectionFailed, ServerError

T = TypeVar("T")
Messages = Union[str, Sequence[Mapping[str, Any]]]
Prompt = Union[str, Sequence[Any]]
Classifiable = Union[AnyPath, bytes]

# A little longer than the service itself waits for an answer to begin.
ANSWER_SECONDS = 31 * 60
COLD_START_SECONDS = 15 * 60
STILL_STARTING = "model_starting"
PICTURE_TYPES = {b"\xff\xd8": "jpeg", b"RI": "webp", b"GI": "gif", b"BM": "bmp", b"II": "tiff", b"MM": "tiff"}


class Reply(Untyped):
    """A completion, or one chunk of a stream."""

    @property
    def text(self) -> str:
        """The first choice's text; in a chunk, what is new of it."""
        for choice in self.get("choices", ()):
            if not choice.get("index"):
                message = choice.get("message") or choice.get("delta") or {}
                return str(message.get("content") or choice.get("text") or "")
        return ""


class Picture(Untyped):
    @property
    def content(self) -> bytes:
        return base64.b64decode(self["b64_json"])

    def save(self, path: AnyPath) -> Path:
        with replacing(Path(path)) as file:
            file.write(self.content)
        return Path(path)


class Pictures(Untyped):
    data: list[Picture]


def _conversation(messages: Messages) -> Sequence[Mapping[str, Any]]:
    return [{"role": "user", "content": messages}] if isinstance(messages, str) else list(messages)


def _text_or_data_url(item: Classifiable) -> str:
    if isinstance(item, str):
        return item
    content = item if isinstance(item, bytes) else Path(item).read_bytes()
    return f"data:image/{PICTURE_TYPES.get(content[:2], 'png')};base64,{base64.b64encode(content).decode()}"


class Inference(Routes):
    """Each call waits for the model's replica to start, for up to 15 minutes."""

    def chat(self, model: str, messages: Messages, **settings: Any) -> Reply:
        """A string is one message from the user."""
        body = {"model": model, "messages": _conversation(messages), **settings}
        return Reply(self._answer(Route("POST /v1/chat/completions"), body))

    def chat_stream(self, model: str, messages: Messages, **settings: Any) -> Iterator[Reply]:
        """Leaving the loop stops the generation."""
        body = {"model": model, "messages": _conversation(messages), **settings}
        return self._chunks(Route("POST /v1/chat/completions"), body)

    def complete(self, model: str, prompt: Prompt, **settings: Any) -> Reply:
        return Reply(
            self._answer(Route("POST /v1/completions"), {"model": model, "prompt": prompt, **settings})
        )

    def complete_stream(self, model: str, prompt: Prompt, **settings: Any) -> Iterator[Reply]:
        return self._chunks(Route("POST /v1/completions"), {"model": model, "prompt": prompt, **settings})

    def classify(self, model: str, input: Classifiable | Sequence[Classifiable], **settings: Any) -> Untyped:
        """A string is a text; a `Path` or bytes are a picture."""
        items = [input] if isinstance(input, (str, bytes, os.PathLike)) else input
        body = {"model": model, "input": [_text_or_data_url(item) for item in items], **settings}
        return Untyped(self._answer(Route("POST /v1/classifications"), body))

    def generate_images(self, model: str, prompt: str, **settings: Any) -> Pictures:
        body = {"model": model, "prompt": prompt, **settings}
        return Pictures(self._answer(Route("POST /v1/images/generations"), body))

    def _answer(self, route: Route, body: dict[str, Any]) -> Any:
        if body.get("stream"):
            raise TypeError("For a stream, call chat_stream or complete_stream.")
        return self._ask(route, body, read_json)

    def _ask(self, route: Route, body: dict[str, Any], receive: Callable[[httpx.Response], T]) -> T:
        start = Deadline(COLD_START_SECONDS, "the replica")
        while True:
            try:
                return self._http.exchange(
                    route, receive, body=body, read_timeout=ANSWER_SECONDS, keep_open=bool(body.get("stream"))
                )
            except ServerError as error:
                if error.code != STILL_STARTING or start.left() <= 0:
                    raise
                time.sleep(error.retry_after or 1)

    def _chunks(self, route: Route, body: dict[str, Any]) -> Iterator[Reply]:
        with closing(self._ask(route, {**body, "stream": True}, lambda response: response)) as response:
            try:
                for frame in frames(response.iter_bytes()):
                    if frame.data == "[DONE]":
                        return
                    chunk = json.loads(frame.data)
                    if "error" in chunk:
                        raise error_from(chunk, 500, response)
                    yield Reply(chunk)
            except httpx.RequestError as error:
                raise self._http.broken(error) from error
        raise ConnectionFailed("The answer broke off before its end. Ask again.")
