"""Keeping secrets' values out of what is stored."""

from __future__ import annotations

import json
import os
import re
from typing import Iterable

MASK = b"***"
# A shorter line of a secret, such as a JSON file's brace, would be found all over the log.
SHORTEST_LINE = 6


class Secrets:
    def __init__(self, values: Iterable[str] = ()) -> None:
        forms = {os.fsencode(form) for value in values for form in _forms(value) if form.strip()}
        self._forms = sorted(forms, key=len, reverse=True)
        self._pattern = re.compile(b"|".join(map(re.escape, self._forms)) or b"(?!)")

    def mask(self, text: str) -> str:
        return self._pattern.sub(MASK, text.encode(errors="replace")).decode(errors="replace")

    def mask_so_far(self, data: bytes, ended: bool) -> tuple[bytes, bytes]:
        """What is safe to show of a stream, and the rest, which may yet turn out to be a secret."""
        if not self._forms:
            return data, b""
        undecided = len(data) if ended else min(_start_of_unfinished(form, data) for form in self._forms)
        safe, done = bytearray(), 0
        for found in self._pattern.finditer(data):
            if found.start() >= undecided:
                break
            safe += data[done : found.start()] + MASK
            done = found.end()
        undecided = max(undecided, done)
        return bytes(safe + data[done:undecided]), data[undecided:]


def _forms(value: str) -> list[str]:
    """As it is, as Python and JSON quote it, and line by line. `tunery.job` masks the same."""
    value = value.strip()
    lines = [line.strip() for line in value.splitlines() if len(line.strip()) >= SHORTEST_LINE]
    # Python escapes an apostrophe only in a text that also has a double quote.
    reprs = [repr(value + '"')[1:-2], ascii(value + '"')[1:-2], repr(os.fsencode(value + '"'))[2:-2]]
    reprs += [form.replace("\\'", "'") for form in reprs]
    jsons = [json.dumps(value, ensure_ascii=escaped)[1:-1] for escaped in (True, False)]
    return [value, *reprs, *jsons, *lines]


def _start_of_unfinished(form: bytes, data: bytes) -> int:
    start = max(0, len(data) - len(form) + 1)
    while (start := data.find(form[:1], start)) >= 0:
        if form.startswith(data[start:]):
            return start
        start += 1
    return len(data)
