"""Answers: the server's JSON, with its fields as attributes."""

from __future__ import annotations

import re
import sys
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Dict


class Resource(Dict[str, Any]):
    """A dict, so nothing that a newer server adds is lost. A declared field that is absent is None."""

    def _field(self, name: str) -> Any:
        key = name[:-1] if name.endswith("_") else name
        declared = _declared(type(self))  # type: ignore[arg-type, unused-ignore]
        if name in declared:
            return _wrap(self.get(key), *declared[name])
        if key in self:
            return _wrap(self[key], Resource, False)
        raise AttributeError(f"{type(self).__name__} has no field {name!r}; it has {', '.join(self)}")

    if not TYPE_CHECKING:  # A type checker should notice a misspelt field.
        __getattr__ = _field

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in self.items())})"


class Untyped(Resource):
    """An answer whose fields the API's document leaves open."""

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


@lru_cache(maxsize=None)
def _declared(owner: type) -> dict[str, tuple[type[Resource] | None, bool]]:
    """For each field, the class of the objects in it, and whether they are the values of a map."""
    fields = {}
    for base in reversed(owner.__mro__):
        names = vars(sys.modules[base.__module__])
        for field, annotation in vars(base).get("__annotations__", {}).items():
            mentioned = (names.get(word) for word in re.findall(r"\w+", str(annotation)))
            kinds = (kind for kind in mentioned if isinstance(kind, type) and issubclass(kind, Resource))
            fields[field] = (next(kinds, None), str(annotation).startswith("dict["))
    return fields


def _wrap(value: Any, kind: type[Resource] | None, is_map: bool) -> Any:
    if kind is None or not isinstance(value, (list, dict)):
        return value
    if isinstance(value, list):
        return [_wrap(item, kind, False) for item in value]
    return {key: _wrap(item, kind, False) for key, item in value.items()} if is_map else kind(value)
