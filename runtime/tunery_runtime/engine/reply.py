"""A completion in OpenAI's wire format."""

import time
import uuid
from typing import Any

from tunery_runtime.engine.generation import Completion
from tunery_runtime.engine.request import ChatRequest

Json = dict[str, Any]


class Reply:
    def __init__(self, request: ChatRequest, completion: Completion) -> None:
        self._include_usage = request.include_usage
        self._completion = completion
        self._head = {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": request.model,
        }

    def whole(self, text: str) -> Json:
        message: Json = {"role": "assistant", "content": text, "refusal": None}
        if calls := self._calls():
            message.update(content=text or None, tool_calls=calls)
        reason = self._completion.finish_reason
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": reason}
        return {**self._head, "object": "chat.completion", "choices": [choice], "usage": self._usage()}

    def chunk(self, delta: Json, finish_reason: str | None = None) -> Json:
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
        usage = {"usage": None} if self._include_usage else {}
        return {**self._head, "object": "chat.completion.chunk", "choices": [choice], **usage}

    def last_chunks(self) -> list[Json]:
        chunks = [self.chunk({"tool_calls": [{"index": i, **call}]}) for i, call in enumerate(self._calls())]
        chunks.append(self.chunk({}, self._completion.finish_reason))
        if self._include_usage:
            chunks.append({**self.chunk({}), "choices": [], "usage": self._usage()})
        return chunks

    def _calls(self) -> list[Json]:
        return [
            {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}
            for function in self._completion.calls
        ]

    def _usage(self) -> Json:
        prompt, answer = len(self._completion.prompt), len(self._completion.tokens)
        return {"prompt_tokens": prompt, "completion_tokens": answer, "total_tokens": prompt + answer}
