"""Turning a request into text. Requests take turns on one thread, a token at a time."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import torch

from tunery_runtime import base_model, tool_text
from tunery_runtime.engine.adapters import AdaptedModel
from tunery_runtime.engine.errors import ApiError
from tunery_runtime.engine.request import ChatRequest
from tunery_runtime.engine.weights import Weights
from tunery_runtime.task import InputError

T = TypeVar("T")

# Each running request holds a key-value cache; the rest wait.
MAX_RUNNING = 4
# For the models that declare no limit of their own.
DEFAULT_CONTEXT = 8192
GREEDY_BELOW = 1e-5


def sample(logits: torch.Tensor, temperature: float, top_p: float, random: torch.Generator) -> int:
    if not logits.max().isfinite():
        raise ApiError(500, "The model's output is not finite.")
    if temperature < GREEDY_BELOW:
        return int(logits.argmax())
    chances = (logits / temperature).softmax(-1)
    if top_p < 1:
        ranked, tokens = chances.sort(descending=True)
        chances[tokens[1:][ranked.cumsum(0)[:-1] >= top_p]] = 0
    return int(torch.multinomial(chances, 1, generator=random))


def settled(text: str, markers: list[str]) -> int:
    """How much of a growing text is sure to come before any of the markers."""
    for start in range(max(0, len(text) - max(map(len, markers), default=0)), len(text)):
        if any(marker.startswith(text[start:]) for marker in markers):
            return start
    return len(text)


class Completion:
    """One answer in the making."""

    def __init__(self, model: AdaptedModel, weights: Weights, request: ChatRequest) -> None:
        self._model, self._weights, self._request = model, weights, request
        if request.tools and not weights.chat.has_readable_calls:
            message = "'tools' is not supported for this model, whose tool calls cannot be read back."
            raise ApiError(400, message, param="tools", code="unsupported_parameter")
        try:
            self.prompt = weights.chat.prompt(request.messages, request.tools)
        except InputError as error:
            raise ApiError(400, str(error), param="messages") from error
        context = base_model.context_length(model.base.config) or DEFAULT_CONTEXT
        self._limit = request.max_tokens or max(1, context - len(self.prompt))
        if len(self.prompt) + self._limit > context:
            raise ApiError(
                400,
                f"This model's context is {context} tokens, but the request needs "
                f"{len(self.prompt) + self._limit}: {len(self.prompt)} in the messages and {self._limit} for "
                "the answer. Shorten the messages or lower max_completion_tokens.",
                param="messages",
                code="context_length_exceeded",
            )
        self._random = torch.Generator()
        self._random.manual_seed(self._random.seed() if request.seed is None else request.seed)
        self._cache: Any = None
        self._sent = 0
        self.tokens: list[int] = []
        self.calls: list[dict[str, str]] = []
        self.finish_reason: str | None = None

    def advance(self) -> str:
        """Make one token, and return the text that can now be sent."""
        chat, request = self._weights.chat, self._request
        logits, self._cache = self._model.next_logits(
            self._weights.adapter, self.tokens[-1:] or self.prompt, self._cache
        )
        # Output layers are often padded with rows that no token has.
        token = sample(logits[: chat.vocabulary_size], request.temperature, request.top_p, self._random)
        self.tokens.append(token)
        ended = token in chat.stop_ids
        text = chat.decode(self.tokens[:-1] if ended else self.tokens)
        stops = [text.index(stop) for stop in request.stop if stop in text]
        if ended or stops or len(self.tokens) == self._limit:
            self.finish_reason = "stop" if ended or stops else "length"
            self._cache = None
            text = self._without_calls(text[: min(stops, default=len(text))])
        else:
            text = self._certain_part(text)
        fresh = text[self._sent :]
        self._sent += len(fresh)
        return fresh

    def _certain_part(self, text: str) -> str:
        """Hold back half a character, and whatever may yet become a stop string or a tool call."""
        text = text.rstrip("\ufffd")
        if not self._request.tools:
            return text[: settled(text, self._request.stop)]
        text = text.partition(tool_text.CALL_START)[0]
        return text[: settled(text, [*self._request.stop, tool_text.CALL_START])].rstrip()

    def _without_calls(self, text: str) -> str:
        before, marker, rest = text.partition(tool_text.CALL_START)
        calls = tool_text.read_calls(marker + rest) if self._request.tools else None
        if not calls:
            return text
        self.calls = calls
        if self.finish_reason == "stop":
            self.finish_reason = "tool_calls"
        return before.rstrip()


class Generator:
    def __init__(self, model: AdaptedModel, capacity: int) -> None:
        self._model = model
        self._capacity = capacity
        self._admitted = 0
        self._running = asyncio.Semaphore(MAX_RUNNING)
        self._thread = ThreadPoolExecutor(max_workers=1)

    @asynccontextmanager
    async def admit(self, weights: Weights, request: ChatRequest) -> AsyncIterator[Completion]:
        if self._admitted >= self._capacity:
            message = f"The model is busy with {self._capacity} requests; try again shortly."
            raise ApiError(429, message, code="rate_limit_exceeded")
        self._admitted += 1
        try:
            completion = await self._in_turn(lambda: Completion(self._model, weights, request))
            async with self._running:
                yield completion
        finally:
            self._admitted -= 1

    async def text(self, completion: Completion) -> AsyncGenerator[str, None]:
        """The answer, piece by piece. Nothing is computed ahead, so a reader that leaves ends it."""
        while completion.finish_reason is None:
            if piece := await self._in_turn(completion.advance):
                yield piece

    async def _in_turn(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)
