"""Generated requests to every operation get no 5xx and no answer outside the OpenAPI document.

FUZZ_EXAMPLES and FUZZ_SEED give a longer or another run. No worker runs, so no generated command is executed,
and each field that can name a place is pinned to this test's own servers.
"""

import os
import random
import re
from collections import Counter
from contextlib import suppress
from itertools import chain
from urllib.parse import quote, urlsplit

import pytest
import requests
import schemathesis
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis.errors import Unsatisfiable
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.core.failures import FailureGroup
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from harness.client import DOCUMENT
from harness.extremes import extremes
from harness.holdings import Holdings
from harness.routes import ADMIN, ANYONE, OPERATIONS, OWNER, PERSON, ROUTES, WORKER
from harness.world import open_world

EXAMPLES, SEED = int(os.environ.get("FUZZ_EXAMPLES", 5)), int(os.environ.get("FUZZ_SEED", 1))
CHECKS = [not_a_server_error, status_code_conformance, content_type_conformance, response_schema_conformance]


@pytest.fixture(scope="module")
def world(tmp_path_factory, postgres, s3):
    with open_world(tmp_path_factory.mktemp("fuzz"), postgres, s3) as running:
        yield running


@pytest.fixture(scope="module")
def schema():
    config = {"generation": {"with-security-parameters": False}}
    return schemathesis.openapi.from_dict(DOCUMENT, config=schemathesis.Config.from_dict(config))


@pytest.fixture(scope="module")
def session():
    with requests.Session() as direct:
        direct.trust_env = False
        yield direct


@pytest.fixture(scope="module")
def read_only(world):
    return Holdings(world)


def places(url):
    """For each field that can name a place, what becomes of generated text."""
    host = urlsplit(url).netloc

    def tuned_model(text):
        """Such a name is looked for in the database alone."""
        return "ft:" + text.replace("/", "")

    return {
        "url": lambda text: f"{url}/{text}",
        "hosts": lambda _: host,
        "image": lambda text: f"docker://{host}/{text}",
        "dataset": lambda _: "tunery-tests/absent",
        "model": tuned_model,
        "base_model": tuned_model,
    }


def pinned(value, pins, name=None):
    if isinstance(value, dict):
        return {key: pinned(inner, pins, key) for key, inner in value.items()}
    if isinstance(value, list):
        return [pinned(inner, pins, name) for inner in value]
    return pins[name](value) if isinstance(value, str) and name in pins else value


def test_every_field_that_sounds_like_a_place_is_pinned():
    schemas, names, seen = DOCUMENT["components"]["schemas"], set(), set()

    def visit(part):
        for key, inner in part.items() if isinstance(part, dict) else enumerate(part):
            if key == "$ref" and inner not in seen:
                seen.add(inner)
                visit(schemas[inner.rpartition("/")[2]])
            elif isinstance(inner, dict | list):
                names.update(inner if key == "properties" else ())
                visit(inner)

    for path, method in OPERATIONS.values():
        visit(DOCUMENT["paths"][path][method].get("requestBody", {}))
    sounds = "(url|uri|host|address|endpoint|bucket|image|model|dataset|repository)s?$"
    no_places = {"runs_images", "text_to_image"}
    assert {name for name in names if re.search(sounds, name)} - no_places == set(places("http://host"))


def generate(operation, described):
    # Only a body or a query can be wrong: any text will do as an id.
    has_fields = "requestBody" in described or query_of(described)["properties"]
    cases = []
    for mode in GenerationMode if has_fields else [GenerationMode.POSITIVE]:

        @seed(SEED)
        @settings(
            max_examples=EXAMPLES,
            phases=[Phase.generate],
            database=None,
            deadline=None,
            suppress_health_check=list(HealthCheck),
        )
        @given(operation.as_strategy(generation_mode=mode))
        def collect(case):
            cases.append(case)

        # No text is wrong for a field that takes any.
        with suppress(*[Unsatisfiable] * (mode == GenerationMode.NEGATIVE)):
            collect()
    return cases


def query_of(described):
    asked = [one for one in described.get("parameters", []) if one["in"] == "query"]
    return {"type": "object", "properties": {one["name"]: one["schema"] for one in asked}}


def some_of(fields, chance):
    return dict(chance.sample(sorted(fields.items()), min(len(fields), chance.randint(1, 2))))


class Fuzzer:
    def __init__(self, route, own, schema):
        path, method = OPERATIONS[route.operation]
        self._route, self._own, self._names = route, own, re.findall(r"{(\w+)}", path)
        self._operation, self._described = schema[path][method], DOCUMENT["paths"][path][method]
        self._chance, self._pins = random.Random(f"{SEED} {route.line}"), places(own.new.url)

    def _valid(self):
        """Made again for each case, since the last may have spent a name or an attempt."""
        request = self._route.request(self._own)
        ids = dict(zip(self._names, map(quote, self._route.ids(self._own)), strict=True))
        return ids, request.get("params", {}), request["json"]

    def generated(self):
        """Mostly with real ids, and as a valid request with a generated field or two, to get further."""
        for case in generate(self._operation, self._described):
            ids, query, body = self._valid()
            made_up = pinned(case.path_parameters, self._pins)
            case.path_parameters = ids | (
                some_of(made_up, self._chance) if self._chance.random() < 0.2 else {}
            )
            case.body, case.query = pinned(case.body, self._pins), pinned(case.query, self._pins)
            if self._chance.random() < 0.7:
                case.query = query | some_of(case.query or {}, self._chance)
                if isinstance(case.body, dict) and isinstance(body, dict):
                    case.body = body | some_of(case.body, self._chance)
            yield case

    def at_the_edges(self):
        _, first_query, first_body = self._valid()
        form = self._described.get("requestBody", {}).get("content", {}).get("application/json")
        for edgy in extremes(form["schema"], first_body) if form else []:
            ids, query, body = self._valid()
            body = (
                self._changed(body, first_body, edgy) if isinstance(edgy, dict) else pinned(edgy, self._pins)
            )
            yield self._operation.Case(
                path_parameters=ids, query=query, body=body, media_type="application/json"
            )
        for edgy in extremes(query_of(self._described), first_query):
            ids, query, _ = self._valid()
            yield self._operation.Case(path_parameters=ids, query=self._changed(query, first_query, edgy))
        for name in self._names:
            ids, query, body = self._valid()
            more = {"body": body, "media_type": "application/json"} if form else {}
            ids |= pinned({name: "a%00"}, self._pins)
            yield self._operation.Case(path_parameters=ids, query=query, **more)

    def _changed(self, valid, first, edgy):
        changes = {name: value for name, value in edgy.items() if name not in first or value != first[name]}
        return valid | pinned(changes, self._pins)


@pytest.mark.parametrize("route", ROUTES, ids=lambda route: " ".join(OPERATIONS[route.operation][::-1]))
def test_generated_requests_get_documented_answers(route, world, schema, session, read_only):
    own, logged = read_only if route.method == "GET" else Holdings(world), len(world.service.api.output())
    route.request(own)
    special = {ANYONE: world.caller(), ADMIN: world.admin, WORKER: own.worker.caller}
    caller = own.person if route.needs == PERSON else special.get(route.needs, own.keys[OWNER])
    fuzzer, statuses, faults = Fuzzer(route, own, schema), Counter(), []
    for case in chain(fuzzer.at_the_edges(), fuzzer.generated()):
        session.cookies.clear()
        response = case.call(world.service.client.url, session, caller.headers, allow_redirects=False)
        statuses[response.status_code] += 1
        try:
            case.validate_response(response, checks=CHECKS)
        except FailureGroup as group:
            sent = re.sub(r"[^\0-~]{20,}", "…", f"{case.path_parameters} {case.query} {case.body}")
            faults.append(f"{response.status_code} {group.exceptions[0]!s:.300} <- {sent:.500}")
    assert not faults, "\n".join(faults)
    assert statuses.keys() - {401, 403}, statuses
    # What was accepted must not trip up the queue, or the work that goes on in the background.
    own.worker.caller.request("POST", "/worker/v1/sync", json={})
    assert not re.findall(".*(?:ERROR|panicked).*", world.service.api.output()[logged:])
