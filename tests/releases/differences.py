"""The ways in which a later API can let down a program that was written against an earlier one."""

import math
from collections import defaultdict
from dataclasses import dataclass, field

ANY_TYPE = {"null", "boolean", "integer", "number", "string", "array", "object"}
UPPER_BOUNDS, LOWER_BOUNDS = ["maximum", "maxLength", "maxItems"], ["minimum", "minLength", "minItems"]


@dataclass
class Place:
    """What may stand at one place in a request or an answer, over all the alternatives of its schema."""

    types: set = field(default_factory=set)
    # None stands for any value.
    values: set = field(default_factory=set)
    # Lower bounds are negated, so that more is always looser.
    bounds: dict = field(default_factory=dict)
    required: bool = False


def _describe(schema, path, places, schemas, within=()):
    if reference := schema.get("$ref"):
        if reference not in within:
            _describe(schemas[reference.rpartition("/")[2]], path, places, schemas, (*within, reference))
        return
    parts = [part for keyword in ("allOf", "anyOf", "oneOf") for part in schema.get(keyword, [])]
    place = places[path]
    if not parts:
        types = schema.get("type", ANY_TYPE)
        place.types |= {types} if isinstance(types, str) else set(types)
        if types != "null":
            place.values |= set(schema.get("enum", [None]))
            bounds = {name: schema.get(name, math.inf) for name in UPPER_BOUNDS}
            bounds |= {name: -schema.get(name, -math.inf) for name in LOWER_BOUNDS}
            place.bounds = {name: max(value, place.bounds.get(name, value)) for name, value in bounds.items()}
    for part in parts:
        _describe(part, path, places, schemas, within)
    for name, inner in schema.get("properties", {}).items():
        _describe(inner, (*path, name), places, schemas, within)
        places[*path, name].required |= name in schema.get("required", [])
    for keyword in "items", "additionalProperties":
        if isinstance(schema.get(keyword), dict):
            _describe(schema[keyword], (*path, "*"), places, schemas, within)


def _places(document):
    """Of the requests, and of the successful answers."""
    requests, answers, schemas = defaultdict(Place), defaultdict(Place), document["components"]["schemas"]
    for route, methods in document["paths"].items():
        for method, operation in methods.items():
            path = (f"{method.upper()} {route}",)
            requests[path] = Place()
            for parameter in operation.get("parameters", []):
                _describe(parameter["schema"], (*path, parameter["name"]), requests, schemas)
                requests[*path, parameter["name"]].required = parameter.get("required", False)
            body = operation.get("requestBody", {})
            for media, content in body.get("content", {}).items():
                _describe(content.get("schema", {}), (*path, media), requests, schemas)
                requests[*path, media].required = body.get("required", False)
            for status, answer in operation["responses"].items():
                for media, content in answer.get("content", {}).items():
                    _describe(content.get("schema", {}), (*path, status, media), answers, schemas)
    return dict(requests), dict(answers)


def _widened(types):
    return types | {"integer"} if "number" in types else types


def _refusals(old, new):
    for path, before in old.items():
        if not (after := new.get(path)):
            if len(path) == 1 or path[:-1] in new:
                yield path, "is no longer taken"
        elif lost := before.types - _widened(after.types):
            yield path, f"no longer takes the type {min(lost)}"
        elif None not in after.values and before.values - after.values:
            yield path, "takes fewer values"
        elif any(after.bounds.get(name, math.inf) < bound for name, bound in before.bounds.items()):
            yield path, "has tighter bounds"
    for path, after in new.items():
        if after.required and path[:-1] in old and not old.get(path, Place()).required:
            yield path, "is now required"


def _surprises(old, new):
    """A new field, or a new value of an enumeration, is none."""
    for path, before in old.items():
        if not (after := new.get(path)):
            if path[:-1] in new or path[:-1] not in old:
                yield path, "is no longer given"
        elif before.required and not after.required:
            yield path, "may now be missing"
        elif gained := after.types - _widened(before.types):
            yield path, f"may now have the type {min(gained)}"
        elif None not in after.values and before.values - after.values - {None}:
            yield path, "has lost a value"


def between_documents(old, new):
    (old_requests, old_answers), (new_requests, new_answers) = _places(old), _places(new)
    found = [*_refusals(old_requests, new_requests), *_surprises(old_answers, new_answers)]
    return [f"{' '.join(path)} {problem}" for path, problem in found]


def between_answers(old, new, path=""):
    """Fields may be added. Nothing else may change."""
    if isinstance(old, dict) and isinstance(new, dict):
        return [
            difference
            for name, value in old.items()
            for difference in between_answers(value, new.get(name, "(missing)"), f"{path} {name}".strip())
        ]
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return between_answers(dict(enumerate(old)), dict(enumerate(new)), path)
    return [] if old == new else [f"{path} was {old!r}, and is {new!r}"]
