"""Masking the job's secrets in what goes past the supervisor, which masks what is printed."""

from __future__ import annotations

import json
import os

SHORTEST_LINE = 6


def _forms(value: str) -> list[str]:
    """The supervisor has the same. It cannot import this package, which sets signal handlers."""
    value = value.strip()
    lines = [line.strip() for line in value.splitlines() if len(line.strip()) >= SHORTEST_LINE]
    # Python escapes an apostrophe only in a text that also has a double quote.
    reprs = [repr(value + '"')[1:-2], ascii(value + '"')[1:-2], repr(os.fsencode(value + '"'))[2:-2]]
    reprs += [form.replace("\\'", "'") for form in reprs]
    jsons = [json.dumps(value, ensure_ascii=escaped)[1:-1] for escaped in (True, False)]
    return [value, *reprs, *jsons, *lines] if value else []


# Read at import, since a script may take a secret out of its environment.
_NAMES = filter(None, os.environ.get("TUNERY_SECRET_VARIABLES", "").split(","))
_FORMS = sorted({form for name in _NAMES for form in _forms(os.environ.get(name, ""))}, key=len, reverse=True)


def mask(text: str) -> str:
    for form in _FORMS:
        text = text.replace(form, "***")
    return text
