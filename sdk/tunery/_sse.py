"""Server-sent events."""

from __future__ import annotations

from typing import Iterable, Iterator, NamedTuple


class Frame(NamedTuple):
    event: str
    id: str | None
    data: str


def frames(chunks: Iterable[bytes]) -> Iterator[Frame]:
    """Whole frames only. Lines are split as bytes: Unicode's other line ends may stand in the data."""
    rest = b""
    fields: dict[str, list[str]] = {}
    for chunk in chunks:
        *lines, rest = (rest + chunk).split(b"\n")
        for line in lines:
            text = line.rstrip(b"\r").decode(errors="replace")
            if text:
                name, _, value = text.partition(":")
                fields.setdefault(name, []).append(value[1:] if value.startswith(" ") else value)
                continue
            if "data" in fields:
                event_id = fields["id"][-1] if "id" in fields else None
                yield Frame(fields.get("event", ["message"])[-1], event_id, "\n".join(fields["data"]))
            fields = {}
