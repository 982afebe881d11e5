"""The client against openapi/tunery.json: nothing of /v1 is missing, and nothing is made up."""

import ast
import re
from collections import defaultdict

import pytest

import generate
from tunery import params, types

PACKAGE = generate.SDK / "tunery"
# Redirects, which only a browser can follow to their end.
FOR_BROWSERS = {"GET /v1/auth/oidc/start", "GET /v1/auth/oidc/callback"}
# Answers that the client reads for its own use.
NOT_HANDED_ON = {"POST /v1/workspaces/{}/contents", "POST /v1/workspaces/{}/missing"}


def shape(route):
    return re.sub(r"{\w+}", "{}", route)


def twin(route):
    """OpenAI's routes of one job, and PATCH, have the same handlers as these."""
    return shape(route).replace("/v1/fine_tuning/jobs/{}", "/v1/jobs/{}").replace("PATCH ", "POST ")


def calls_of(name, tree):
    return [node for node in ast.walk(tree) if isinstance(node, ast.Call) and ast.unparse(node.func) == name]


def callers():
    """For each route, the functions that name it."""
    found = defaultdict(list)
    for path in PACKAGE.rglob("*.py"):
        for function in ast.walk(ast.parse(path.read_text())):
            for call in calls_of("Route", function) if isinstance(function, ast.FunctionDef) else []:
                if isinstance(template := call.args[0], ast.Constant):
                    assert template.value.count("{") == len(call.args) - 1, ast.unparse(call)
                    found[shape(template.value)].append(function)
    return found


CALLERS = callers()
OPERATIONS = {route: operation for route, operation in generate.operations() if route not in FOR_BROWSERS}


def sent_names(functions):
    """The keys and keywords with which the functions fill their requests."""
    nodes = [node for function in functions for node in ast.walk(function)]
    names = {node.value for node in nodes if isinstance(node, ast.Constant)}
    names |= {node.arg for node in nodes if isinstance(node, ast.keyword)}
    source = "".join(map(ast.unparse, functions))
    for filters in re.findall(r"Unpack\[params\.(\w+)]", source):
        names |= set(getattr(params, filters).__annotations__)
    names |= {"after", "limit"} if "**paging" in source else set()
    return names | ({"Idempotency-Key"} if "idempotency_key" in source else set())


@pytest.mark.parametrize(("filename", "source"), generate.modules().items(), ids=generate.modules())
def test_the_generated_types_are_current(filename, source):
    assert (PACKAGE / filename).read_text() == source, "run: python sdk/generate.py"


def test_every_route_has_a_caller_and_every_call_a_route():
    assert sorted(set(map(twin, OPERATIONS)) - set(CALLERS)) == []
    assert sorted(set(CALLERS) - set(map(shape, OPERATIONS))) == []


def test_every_field_and_parameter_of_a_request_can_be_given():
    missing = {}
    for route, operation in OPERATIONS.items():
        wanted = {one["name"] for one in operation.get("parameters", []) if one["in"] != "path"}
        for body in operation.get("requestBody", {}).get("content", {}).values():
            schema = body.get("schema", {})
            for variant in [schema, *generate.choices_of(schema)]:
                wanted |= set(generate.fields_of(variant))
        if lacking := wanted - sent_names(CALLERS.get(twin(route), [])):
            missing[route] = lacking
    assert missing == {}


def test_no_list_has_a_filter_that_the_service_lacks():
    for route, operation in OPERATIONS.items():
        # `metadata[key]=value` has no place among OpenAPI's parameters.
        known = {one["name"] for one in operation.get("parameters", [])} | {"metadata", None}
        for pager in (call for one in CALLERS.get(shape(route), []) for call in calls_of("Pager", one)):
            assert {keyword.arg for keyword in pager.keywords} <= known, route


def test_every_field_of_an_answer_is_declared_by_the_class_that_is_returned():
    missing = {}
    for route, operation in OPERATIONS.items():
        schema = generate.answer_schema(operation)
        if not schema or shape(route) in NOT_HANDED_ON:
            continue
        source = "".join(map(ast.unparse, CALLERS.get(twin(route), [])))
        classes = re.findall(r"\btypes\.(\w+)", re.sub(r"(?<![.\w])Job\b", "types.Job", source))
        declared = {field.rstrip("_") for name in classes for field in getattr(types, name).__annotations__}
        if lacking := set(generate.fields_of(generate.item_schema(schema))) - declared:
            missing[route] = lacking
    assert missing == {}
