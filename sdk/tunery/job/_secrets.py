"""Masking the job's secrets in what goes past the supervisor, which masks what is printed."""

from __future__ import annotations

import json
import os

SHORTEST_LINE = 6


def _forms(value: str) -> list[str]:
    value = value.strip()
    lines = [line.strip() for line in value.splitlines() if len(line.strip()) >= SHORTEST_LINE]
    return [value, repr(value)[1:-1], json.dumps(value)[1:-1], *lines] if value else []


# Read at import, since a script may take a secret out of its environment.
_NAMES = filter(None, os.environ.get("TUNERY_SECRET_VARIABLES", "").split(","))
_FORMS = sorted({form for name in _NAMES for form in _forms(os.environ.get(name, ""))}, key=len, reverse=True)


def mask(text: str) -> str:
    for form in _FORMS:
        text = text.replace(form, "***")
    return text
