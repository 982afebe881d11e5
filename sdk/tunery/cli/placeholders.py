"""Filling in `${{scope.name}}`."""

from __future__ import annotations

import re
import shlex
from typing import Mapping

_PLACEHOLDER = r"\$\{\{\s*(?P<name>[\w.-]+)\s*\}\}"
_SHELL_TOKEN = re.compile(rf"{_PLACEHOLDER}|\\[\\\"'()]|\$\(|['\"()\n]|(?<![^\s;&|(])#")


def names(text: str) -> list[str]:
    return re.findall(_PLACEHOLDER, text)


def fill_text(text: str, values: Mapping[str, str]) -> str:
    """Placeholders that have no value are left as they are."""
    return re.sub(_PLACEHOLDER, lambda found: values.get(found["name"], found[0]), text)


def fill_command(command: str, values: Mapping[str, str]) -> str:
    """As `fill_text`, with each value quoted to suit where it stands in the shell line."""
    opened = ["("]

    def replace(found: re.Match[str]) -> str:
        token, inside = found[0], opened[-1]
        if found["name"]:
            return _quote(values[found["name"]], inside) if found["name"] in values else token
        if inside == "'":
            # Here a backslash escapes nothing.
            if token.endswith("'"):
                opened.pop()
        elif (inside, token) in (('"', '"'), ("(", ")"), ("#", "\n")):
            if len(opened) > 1:
                opened.pop()
        elif (inside != "#" and token == "$(") or (inside == "(" and token in ("'", '"', "(", "#")):
            opened.append(token[-1])
        return token

    return _SHELL_TOKEN.sub(replace, command)


def _quote(value: str, inside: str) -> str:
    if inside == "'":
        return value.replace("'", "'\\''")
    return re.sub(r'([\\"$`])', r"\\\1", value) if inside == '"' else shlex.quote(value)
