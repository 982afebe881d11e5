"""Conversations to token ids. Training and serving both go through here, so they cannot disagree."""

import json
import re
from collections.abc import Iterator
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import TemplateError
from transformers import AutoTokenizer

from tunery_runtime import tool_text
from tunery_runtime.base_model import LOCAL_ONLY
from tunery_runtime.task import InputError
from tunery_runtime.tool_text import Message

PLAIN_TEMPLATE = (
    "{% for message in messages %}### {{ message.role | capitalize }}:{{ '\\n' + message.content }}"
    "{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}### Assistant:{{ '\\n' }}{% endif %}"
)
# How many tokens of an answer may have merged with the end of its prompt.
SEAM_TOKENS = 8


class Slot(NamedTuple):
    """A message without its words. A template that keeps one conversation keeps all of that shape."""

    role: str
    has_text: bool = True
    calls: int = 0


USER, ANSWER = Slot("user"), Slot("assistant")
CALL = Slot("assistant", has_text=False, calls=1)


class Turn(NamedTuple):
    """What the engine would be given, and what it should then produce, stop token included."""

    prompt: list[int]
    answer: list[int]


class ChatFormat:
    """A model's tokenizer, chat template and stop tokens."""

    def __init__(self, tokenizer: Any, stop_ids: list[int | None]) -> None:
        self._tokenizer = tokenizer
        self.has_own_template = bool(tokenizer.chat_template)
        if not self.has_own_template:
            adds_bos = tokenizer.encode("a")[0] == tokenizer.bos_token_id
            tokenizer.chat_template = "{{ bos_token }}" * adds_bos + PLAIN_TEMPLATE
        added = tokenizer.added_tokens_decoder
        self._special = re.compile(
            "|".join(re.escape(t.content) for t in added.values() if t.special) or "$^"
        )
        # Added tokens that are not special, such as <think>, are meant to be written in messages.
        tokenizer.chat_control_tokens = []
        self._keeps = lru_cache(maxsize=1024)(self._try_shape)

        self.writes_system = self.writes_tools = True
        if not self._keeps((USER, ANSWER), False):
            raise InputError("The model's chat template cannot write a question and its answer.")
        self.writes_system = self._keeps((Slot("system"), USER, ANSWER), False)
        self.writes_tools = self._keeps((USER, CALL, Slot("tool"), ANSWER), True)
        self._keeps.cache_clear()

        closing = self._render(*_stand_in((USER, ANSWER), False)).rpartition("Text1x")[2]
        closers = [
            token
            for token in tokenizer.encode(closing, add_special_tokens=False)
            if token in added and added[token].content.strip()
        ]
        candidates = [
            token for token in (*closers[:1], tokenizer.eos_token_id, *stop_ids) if token is not None
        ]
        if not candidates:
            raise InputError("The model has no end-of-sequence token, so its answers could never end.")
        self.end_of_turn: int = candidates[0]
        self.stop_ids = frozenset(candidates)

    @classmethod
    def load(cls, folder: Path) -> "ChatFormat":
        try:
            tokenizer = AutoTokenizer.from_pretrained(folder, **LOCAL_ONLY)
        except (OSError, ValueError) as error:
            raise InputError(f"The model's tokenizer cannot be read: {str(error).splitlines()[0]}") from error
        settings = folder / "generation_config.json"
        stop_ids = json.loads(settings.read_bytes()).get("eos_token_id") if settings.exists() else None
        return cls(tokenizer, stop_ids if isinstance(stop_ids, list) else [stop_ids])

    def save(self, folder: Path) -> None:
        self._tokenizer.save_pretrained(folder)
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": sorted(self.stop_ids)}))

    @property
    def vocabulary_size(self) -> int:
        return len(self._tokenizer)

    def prompt(self, messages: list[Message], tools: list[Any]) -> list[int]:
        """The ids after which the model writes the next assistant turn."""
        return self._encode(self._checked(messages, tools), tools, prompt=True)

    def turns(self, messages: list[Message], tools: list[Any]) -> Iterator[Turn]:
        """Each assistant turn that is to be learned."""
        checked = self._checked(messages, tools)
        for index, message in enumerate(messages):
            if message["role"] == "assistant" and message.get("weight") != 0:
                if index == 0:
                    raise InputError(
                        "It starts with an answer; put a message before it or set its weight to 0."
                    )
                prompt = self._encode(checked[:index], tools, prompt=True)
                answer = self._after(prompt, self._encode(checked[: index + 1], tools, prompt=False))
                yield Turn(prompt, self._up_to_stop(answer))

    def decode(self, ids: list[int], *, special: bool = False) -> str:
        text: str = self._tokenizer.decode(
            ids, skip_special_tokens=not special, clean_up_tokenization_spaces=False
        )
        return text

    @cached_property
    def has_readable_calls(self) -> bool:
        """Whether the model's tool calls are in the form that `tool_text.read_calls` takes."""
        try:
            answer = self.decode(next(self.turns(*_stand_in((USER, CALL), True))).answer[:-1])
        except InputError:
            return False
        return bool(tool_text.read_calls(answer[answer.find(tool_text.CALL_START) :]))

    def _checked(self, messages: list[Message], tools: list[Any]) -> list[Message]:
        """The messages as templates expect them, once it is certain that none will be left out."""
        normal = [_normalise(message) for message in messages]
        self._render(normal, tools)
        shape = tuple(Slot(m["role"], bool(m["content"]), len(m.get("tool_calls", []))) for m in normal)
        if not self._keeps(shape, bool(tools)):
            raise InputError(
                "The model's chat template would leave out part of this conversation, such as a later system "
                "message or the text beside a tool call; move that part into a message of its own."
            )
        return normal

    def _try_shape(self, shape: tuple[Slot, ...], has_tools: bool) -> bool:
        messages, tools = _stand_in(shape, has_tools)
        try:
            text = self._render(messages, tools)
        except InputError:
            return False
        return all(word in text for word in re.findall(r"(?:Text|Value|Tool)\w+x", repr([messages, tools])))

    def _render(self, messages: list[Message], tools: list[Any]) -> str:
        return str(self._apply(messages, tools, tokenize=False))

    def _encode(self, messages: list[Message], tools: list[Any], *, prompt: bool) -> list[int]:
        # The template writes the BOS, and a special token typed into a message stays text.
        typed = bool(self._special.search(json.dumps([messages, tools], ensure_ascii=False)))
        ids: list[int] = self._apply(
            messages,
            tools,
            add_generation_prompt=prompt,
            return_dict=False,
            sanitize_control_tokens=typed,
            tokenizer_kwargs={"verbose": False},
        )
        return ids

    def _apply(self, messages: list[Message], tools: list[Any], **options: Any) -> Any:
        if not self.writes_tools:
            messages, tools = tool_text.write_out(messages, tools), []
        if not self.writes_system:
            messages = _system_as_user(messages)
        try:
            return self._tokenizer.apply_chat_template(messages, tools=tools or None, **options)
        except (TemplateError, TypeError) as error:
            raise InputError(f"The model's chat template refuses this conversation: {error}") from error

    def _up_to_stop(self, answer: list[int]) -> list[int]:
        """The answer with exactly one stop token, at its end."""
        stops = [at for at, token in enumerate(answer) if token in self.stop_ids]
        if not stops:
            return [*answer, self.end_of_turn]
        if self.decode(
            [token for token in answer[stops[0] : stops[-1]] if token not in self.stop_ids]
        ).strip():
            raise InputError(
                "The model's chat template puts a stop token inside this answer, so the rest would be lost; "
                "choose another base model."
            )
        return answer[: stops[0] + 1]

    def _after(self, prompt: list[int], whole: list[int]) -> list[int]:
        """The rest of `whole`. A token that spans the prompt's end is cut there, as it is in serving."""
        if whole[: len(prompt)] == prompt:
            return whole[len(prompt) :]
        prompt_text = self.decode(prompt, special=True)
        shared = next((at for at, (a, b) in enumerate(zip(prompt, whole, strict=False)) if a != b), 0)
        for end in range(shared + 1, shared + SEAM_TOKENS):
            text = self.decode(whole[:end], special=True)
            if text.startswith(prompt_text) and not text.endswith("\ufffd"):
                rest = text[len(prompt_text) :]
                return [*self._tokenizer.encode(rest, add_special_tokens=False), *whole[end:]]
        raise InputError(
            "The model's chat template does not write an answer after the prompt that asks for it, "
            "so what is trained would differ from what is served; choose another base model."
        )


def _normalise(message: Message) -> Message:
    normal = {key: value for key, value in message.items() if key != "weight" and value}
    normal.setdefault("content", "")
    if calls := normal.get("tool_calls"):
        normal["tool_calls"] = [
            {**call, "function": _with_parsed_arguments(call["function"])} for call in calls
        ]
    return normal


def _with_parsed_arguments(function: dict[str, Any]) -> dict[str, Any]:
    """OpenAI keeps arguments as a JSON string, which a template would encode a second time."""
    arguments = function["arguments"]
    try:
        return {
            **function,
            "arguments": json.loads(arguments or "{}") if isinstance(arguments, str) else arguments,
        }
    except ValueError as error:
        raise InputError(f"The arguments of the call to {function['name']} are not JSON: {error}.") from error


def _system_as_user(messages: list[Message]) -> list[Message]:
    """Put each system message at the start of the user's next one."""
    folded: list[Message] = []
    previous_role = None
    for message in messages:
        role = message["role"]
        if previous_role == "system" and role in ("system", "user"):
            folded[-1]["content"] += f"\n\n{message['content']}"
        else:
            folded.append({**message, "role": "user" if role == "system" else role})
        previous_role = role
    return folded


def _stand_in(shape: tuple[Slot, ...], has_tools: bool) -> tuple[list[Message], list[Any]]:
    """A conversation of this shape, in which every part is a word that occurs once."""
    messages = []
    for index, slot in enumerate(shape):
        message: Message = {"role": slot.role, "content": f"Text{index}x" * slot.has_text}
        if slot.calls:
            functions = [{"name": "f", "arguments": {"a": f"Value{index}_{n}x"}} for n in range(slot.calls)]
            message["tool_calls"] = [
                {"id": "call00000", "type": "function", "function": f} for f in functions
            ]
        if slot.role == "tool":
            message.update(tool_call_id="call00000", name="f")
        messages.append(message)
    parameters = {
        "type": "object",
        "properties": {"a": {"type": "string", "description": "a"}},
        "required": [],
    }
    tool = {"type": "function", "function": {"name": "f", "description": "Tool0x", "parameters": parameters}}
    return messages, [tool] * has_tools
