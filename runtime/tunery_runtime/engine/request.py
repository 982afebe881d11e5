"""Reading a chat completion request. What cannot be honoured is refused by name."""

import json
from dataclasses import dataclass
from typing import Any

from tunery_runtime.engine.errors import ApiError
from tunery_runtime.tool_text import Message

HONOURED = frozenset(
    {
        *("model", "messages", "tools", "stream", "stream_options"),
        *("max_tokens", "max_completion_tokens", "temperature", "top_p", "seed", "stop"),
    }
)
# These say who is asking or how to cache, and cannot change an answer.
LABELS = frozenset(
    {
        "metadata",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "safety_identifier",
        "user",
    }
)
# Accepted only with a value that asks for what happens anyway.
DEFAULT_ONLY: dict[str, list[Any]] = {
    "frequency_penalty": [0],
    "logit_bias": [{}],
    "logprobs": [False],
    "modalities": [["text"]],
    "n": [1],
    "parallel_tool_calls": [True],
    "presence_penalty": [0],
    "response_format": [{"type": "text"}],
    "service_tier": ["auto", "default"],
    "store": [False],
    "tool_choice": ["auto"],
    "top_logprobs": [0],
}
ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
MAX_STOPS = 4


@dataclass(frozen=True)
class ChatRequest:
    model: str
    messages: list[Message]
    tools: list[Any]
    max_tokens: int | None
    temperature: float
    top_p: float
    seed: int | None
    stop: list[str]
    stream: bool
    include_usage: bool


def parse(body: dict[str, Any]) -> ChatRequest:
    given = {name: value for name, value in body.items() if value is not None}
    if not given.get("tools"):
        given.pop("parallel_tool_calls", None)
        if given.get("tool_choice") == "none":
            del given["tool_choice"]
    for name, value in given.items():
        if name in DEFAULT_ONLY and value not in DEFAULT_ONLY[name]:
            raise _unsupported(name, f"can only be {json.dumps(DEFAULT_ONLY[name][0])} here")
        if name not in DEFAULT_ONLY and name not in HONOURED and name not in LABELS:
            raise _unsupported(name, "is not supported here; leave it out")

    _require(isinstance(given.get("model"), str), "model", "a model's name")
    messages = given.get("messages")
    _require(isinstance(messages, list) and messages, "messages", "a list of at least one message")
    stream = given.get("stream", False)
    _require(isinstance(stream, bool), "stream", "true or false")
    limits = {_integer(given, name, 1) for name in ("max_tokens", "max_completion_tokens")} - {None}
    _require(len(limits) <= 1, "max_tokens", "left out, or equal to 'max_completion_tokens'")
    return ChatRequest(
        model=given["model"],
        messages=[_message(message, f"messages[{index}]") for index, message in enumerate(given["messages"])],
        tools=_tools(given.get("tools", [])),
        max_tokens=next(iter(limits), None),
        temperature=_number(given, "temperature", 2),
        top_p=_number(given, "top_p", 1),
        seed=_integer(given, "seed", -(2**63)),
        stop=_stops(given.get("stop", [])),
        stream=stream,
        include_usage=_include_usage(given.get("stream_options", {}), stream),
    )


def _require(condition: object, param: str, expected: str) -> None:
    if not condition:
        raise ApiError(400, f"'{param}' must be {expected}.", param=param, code="invalid_value")


def _unsupported(param: str, complaint: str) -> ApiError:
    return ApiError(400, f"'{param}' {complaint}.", param=param, code="unsupported_parameter")


def _number(given: dict[str, Any], name: str, most: int) -> float:
    value = given.get(name, 1)
    _require(type(value) in (int, float) and 0 <= value <= most, name, f"from 0 to {most}, not {value!r}")
    return float(value)


def _integer(given: dict[str, Any], name: str, least: int) -> int | None:
    value = given.get(name)
    valid = value is None or (type(value) is int and least <= value < 2**63)
    _require(valid, name, f"a 64-bit integer of at least {least}, not {value!r}")
    return value


def _stops(value: Any) -> list[str]:
    stops = value if isinstance(value, list) else [value]
    valid = len(stops) <= MAX_STOPS and all(isinstance(stop, str) and stop for stop in stops)
    _require(valid, "stop", f"a string or up to {MAX_STOPS} strings, none of them empty")
    return stops


def _include_usage(options: Any, stream: bool) -> bool:
    _require(isinstance(options, dict), "stream_options", "an object")
    _require(stream or not options, "stream_options", "left out unless 'stream' is true")
    for name, value in options.items():
        if name != "include_usage" and value:
            raise _unsupported(f"stream_options.{name}", "is not supported here; leave it out")
    wanted = options.get("include_usage")
    _require(wanted is None or isinstance(wanted, bool), "stream_options.include_usage", "true or false")
    return bool(wanted)


def _function(item: Any, param: str) -> dict[str, Any]:
    function: Any = item.get("function") if isinstance(item, dict) else None
    valid = isinstance(function, dict) and isinstance(function.get("name"), str)
    _require(valid, param, "an object with a 'function' that has a 'name'")
    return dict(function)


def _tools(tools: Any) -> list[Any]:
    _require(isinstance(tools, list), "tools", "a list")
    for index, tool in enumerate(tools):
        if _function(tool, f"tools[{index}]").get("strict"):
            raise _unsupported(f"tools[{index}].function.strict", "can only be false here")
    return list(tools)


def _message(message: Any, param: str) -> Message:
    _require(isinstance(message, dict), param, "an object")
    role = message.get("role")
    _require(isinstance(role, str) and role in ROLES, f"{param}.role", f"one of {', '.join(ROLES)}")
    parsed: Message = {"role": ROLES[role], "content": ""}
    for name, value in message.items():
        if name == "content" and value is not None:
            parsed[name] = _text(value, f"{param}.content")
        elif name == "role" or value in (None, []):
            continue
        elif name in ("name", "tool_call_id"):
            _require(isinstance(value, str), f"{param}.{name}", "a string")
            parsed[name] = value
        elif name == "tool_calls" and role == "assistant":
            _require(isinstance(value, list), f"{param}.tool_calls", "a list")
            for index, call in enumerate(value):
                place = f"{param}.tool_calls[{index}]"
                arguments = _function(call, place).get("arguments")
                _require(isinstance(arguments, str), f"{place}.function.arguments", "a JSON string")
            parsed[name] = value
        else:
            raise _unsupported(f"{param}.{name}", "is not supported here; leave it out")
    _require(message.get("content") is not None or "tool_calls" in parsed, f"{param}.content", "given")
    return parsed


def _text(content: Any, param: str) -> str:
    if isinstance(content, str):
        return content
    _require(isinstance(content, list), param, "a string or a list of text parts")
    for index, part in enumerate(content):
        valid = isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)
        _require(valid, f"{param}[{index}]", "a text part, since this model reads only text")
    return "".join(part["text"] for part in content)
