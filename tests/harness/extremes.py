"""Values at the edges of their types, one field at a time. Random ones seldom get there."""

from harness.client import DOCUMENT

EDGES = {
    "integer": [-(2**63), 0, 2**31 - 1, 2**32 - 1, 2**63 - 1, 2**64 - 1],
    "number": [-1e308, 0, 1e308],
    # The last does not compress, and so is too long for an index.
    "string": ["", "a\0", "".join(chr(0x4E00 + number * 7919 % 20_000) for number in range(3000))],
    "boolean": [False, True],
}
PLAIN = {"integer": 1, "number": 1, "string": "a", "boolean": True, "array": []}


def _resolved(schema):
    return (
        DOCUMENT["components"]["schemas"][schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema
    )


def _kind(schema):
    kind = schema.get("type")
    return kind[0] if isinstance(kind, list) else kind


def plain(schema):
    """A small value that the schema allows."""
    schema = _resolved(schema)
    if "oneOf" in schema:
        return plain(next(choice for choice in schema["oneOf"] if _kind(choice) != "null"))
    if "allOf" in schema:
        return {name: value for part in schema["allOf"] for name, value in plain(part).items()}
    if "enum" in schema:
        return schema["enum"][0]
    if _kind(schema) == "object":
        return {name: plain(schema["properties"][name]) for name in schema.get("required", [])}
    return PLAIN.get(_kind(schema), "a")


def extremes(schema, valid=None, seen=None):
    """Copies of `valid`, each with one field at an edge. A type that occurs again is passed over."""
    seen = set() if seen is None else seen
    if "properties" in _resolved(schema) and "$ref" in schema:
        if schema["$ref"] in seen:
            return
        seen.add(schema["$ref"])
    schema = _resolved(schema)
    if "oneOf" in schema:
        choices = [choice for choice in schema["oneOf"] if _kind(choice) != "null"]
        for choice in choices:
            yield from extremes(choice, valid if len(choices) == 1 else None, seen)
    elif "allOf" in schema:
        for part in schema["allOf"]:
            yield from extremes(part, valid or plain(schema), seen)
    elif _kind(schema) == "object":
        valid = valid or plain(schema)
        for name, inner in schema.get("properties", {}).items():
            yield from (valid | {name: value} for value in extremes(inner, valid.get(name), seen))
        if isinstance(inner := schema.get("additionalProperties"), dict):
            yield from ({"a": value} for value in extremes(inner, None, seen))
            yield from ({name: plain(inner)} for name in EDGES["string"])
    elif _kind(schema) == "array":
        yield from ([value] for value in extremes(schema["items"], valid[0] if valid else None, seen))
    elif "enum" not in schema:
        yield from EDGES.get(_kind(schema), [])
