"""Writes tunery/types.py (answers) and tunery/params.py (requests) from openapi/tunery.json."""

import json
import keyword
import textwrap
from pathlib import Path

SDK = Path(__file__).parent
DOCUMENT = json.loads((SDK.parent / "openapi" / "tunery.json").read_text())
SCHEMAS = DOCUMENT["components"]["schemas"]
SCALARS = {"string": "str", "integer": "int", "number": "float", "boolean": "bool", "null": "None"}
# A field with one of these names hides the built-in from the rest of its class.
HIDDEN_BY_FIELDS = ("str", "int", "float", "bool", "list", "dict")

# Lists with too many filters to spell out in a signature.
FILTERS = {"GET /v1/audit_events": "AuditFilter", "GET /v1/usage": "UsageFilter"}

ANSWERS_HEAD = '''"""The API's answers. Written by generate.py; do not edit."""

from __future__ import annotations

from typing import Any

from tunery._resource import Resource
'''
REQUESTS_HEAD = '''"""The API's requests. Written by generate.py; do not edit."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypedDict

if TYPE_CHECKING:
    from typing_extensions import Required
'''


def operations():
    """Each route of /v1, as in `GET /v1/files`, and its description."""
    for path, methods in DOCUMENT["paths"].items():
        if path.startswith("/v1/"):
            for method, operation in methods.items():
                yield f"{method.upper()} {path}", operation


def json_schema(message):
    return message.get("content", {}).get("application/json", {}).get("schema")


def request_schema(operation):
    return json_schema(operation.get("requestBody", {}))


def query_schema(operation):
    fields = {
        one["name"]: one["schema"] | {"description": one.get("description", "")}
        for one in operation["parameters"]
        if one["in"] == "query" and one["name"] != "format"
    }
    return {"properties": fields}


def answer_schema(operation):
    return next((json_schema(r) for code, r in operation["responses"].items() if code.startswith("2")), None)


def name_of(schema):
    return schema.get("$ref", "").rpartition("/")[2]


def choices_of(schema):
    return schema.get("oneOf") or schema.get("anyOf") or []


def fields_of(schema):
    """An object's fields, each with its schemas and whether it is always there. A union has all of them."""
    if "$ref" in schema:
        return fields_of(SCHEMAS[name_of(schema)])
    required = schema.get("required", [])
    fields = {name: ([field], name in required) for name, field in schema.get("properties", {}).items()}
    for part in schema.get("allOf", []):
        fields.update(fields_of(part))
    variants = [fields_of(choice) for choice in choices_of(schema)]
    if all(variants):
        for name in dict.fromkeys(name for variant in variants for name in variant):
            found = [variant.get(name, ([], False)) for variant in variants]
            fields[name] = ([one for some, _ in found for one in some], all(always for _, always in found))
    return fields


def union(annotations):
    return " | ".join(sorted(dict.fromkeys(annotations), key=lambda annotation: annotation == "None"))


def comment(text, indent):
    return textwrap.wrap(text, 110, initial_indent=f"{indent}#: ", subsequent_indent=f"{indent}#: ")


class Module:
    """Enums are `str`, since a newer server may have more values."""

    def __init__(self):
        self.classes = {}

    def annotations(self, schema, name):
        """The members of a schema's union. `name` is for a class that the document leaves unnamed."""
        if "$ref" in schema:
            return self.annotations(SCHEMAS[name_of(schema)], name_of(schema))
        kinds = schema.get("type", [])
        kinds = [kinds] if isinstance(kinds, str) else kinds
        if fields_of(schema):
            if SCHEMAS.get(name) != schema:  # A page spells out its items' schema in place of naming it.
                name = next((known for known, same in SCHEMAS.items() if same == schema), name)
            if name not in self.classes:
                self.classes[name] = ""
                self.classes[name] = self.define(name, fields_of(schema))
            return [name, *(["None"] if "null" in kinds else [])]
        if parts := choices_of(schema) or schema.get("allOf"):
            return [member for part in parts for member in self.annotations(part, name)]
        return [self.plain(kind, schema, name) for kind in kinds] or ["Any"]

    def plain(self, kind, schema, name):
        if kind in SCALARS:
            return SCALARS[kind]
        inner = schema.get("items" if kind == "array" else "additionalProperties")
        inner = union(self.annotations(inner if isinstance(inner, dict) else {}, f"{name}Item"))
        return f"list[{inner}]" if kind == "array" else f"dict[str, {inner}]"

    def members(self, owner, fields):
        for name, (schemas, always) in sorted(fields.items()):
            assert name not in HIDDEN_BY_FIELDS, f"{owner}.{name} needs another name"
            unnamed = owner + name.title().replace("_", "")
            kinds = [kind for schema in schemas for kind in self.annotations(schema, unnamed)]
            described = [schema for one in schemas for schema in [one, *choices_of(one)]]
            yield name, kinds, always, next((s["description"] for s in described if "description" in s), "")

    def text(self, head):
        return "\n\n".join([head, *(text for _, text in sorted(self.classes.items()))])


class Answers(Module):
    def define(self, name, fields):
        lines = [f"class {name}(Resource):"]
        for field, kinds, always, description in self.members(name, fields):
            attribute = f"{field}_" if keyword.iskeyword(field) or hasattr(dict, field) else field
            lines += comment(description, "    ")
            lines.append(f"    {attribute}: {union(kinds if always else [*kinds, 'None'])}")
        return "\n".join(lines) + "\n"


class Requests(Module):
    def define(self, name, fields):
        members = [
            (field, f"Required[{union(kinds)}]" if always else union(kinds), description)
            for field, kinds, always, description in self.members(name, fields)
        ]
        if any(keyword.iskeyword(field) for field in fields):
            pairs = json.dumps({field: kind for field, kind, _ in members})
            return f'{name} = TypedDict("{name}", {pairs}, total=False)\n'
        lines = [f"class {name}(TypedDict, total=False):"]
        for field, kind, description in members:
            lines += [*comment(description, "    "), f"    {field}: {kind}"]
        return "\n".join(lines) + "\n"


def item_schema(schema):
    """Of a page, its items; of anything else, itself."""
    fields = fields_of(schema)
    return fields["data"][0][0]["items"] if "has_more" in fields else schema


def modules():
    answers, requests = Answers(), Requests()
    for route, operation in operations():
        if route in FILTERS:
            requests.annotations(query_schema(operation), FILTERS[route])
        unnamed = operation["operationId"].title().replace(".", "").replace("_", "")
        if schema := answer_schema(operation):
            answers.annotations(item_schema(schema), unnamed)
        if schema := request_schema(operation):
            requests.annotations(schema, unnamed)
    return {"types.py": answers.text(ANSWERS_HEAD), "params.py": requests.text(REQUESTS_HEAD)}


if __name__ == "__main__":
    for filename, source in modules().items():
        (SDK / "tunery" / filename).write_text(source)
