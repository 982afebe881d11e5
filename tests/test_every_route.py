"""Every route, as every kind of caller, with real things and valid bodies."""

from functools import cached_property
from types import SimpleNamespace

import pytest

from harness.client import DOCUMENT, check_against_openapi
from harness.holdings import Holdings
from harness.lessons import TINY
from harness.pretend_worker import ending
from harness.routes import (
    ADMIN,
    ANYONE,
    MEMBER,
    OPERATIONS,
    OWNER,
    PERSON,
    ROUTES,
    VIEWER,
    WORKER,
    Route,
    filled,
)
from harness.staff import ROLES
from harness.world import open_world

RIGHTFUL = "rightful"


@pytest.fixture(scope="module")
def world(tmp_path_factory, postgres, s3):
    with open_world(tmp_path_factory.mktemp("walk"), postgres, s3) as running:
        yield running


class Neighbours:
    def __init__(self, world):
        self.world, self.victim, self.other = world, Holdings(world), Holdings(world)
        self._naming = {"OpenAI-Project": self.victim.project}

    @cached_property
    def outsiders(self):
        key, session = self.other.keys[OWNER], self.other.new_session(OWNER)
        return {
            "stranger": self.world.caller(),
            "stranger with a made-up key": self.world.caller("sk-" + "0" * 48),
            "other cluster's worker": self.other.worker.caller,
            "other owner's key, naming the project": self.world.caller(key.token, **self._naming),
            "other owner's session, naming the project": self.world.caller(session.token, **self._naming),
            "other owner's key": key,
            "other owner's session": session,
        }

    @cached_property
    def insiders(self):
        """The weakest first."""
        callers = {"worker": self.victim.worker.caller}
        for role in ROLES:
            callers[f"{role}'s key"] = self.victim.keys[role]
            callers[f"{role}'s session"] = self.victim.new_session(role)
        return callers | {"admin's key": self.world.caller(self.world.admin.token, **self._naming)}


@pytest.fixture(scope="module")
def readers(world):
    return Neighbours(world)


def expected(route, who):
    """A status, or RIGHTFUL."""
    is_worker, is_foreign = who.endswith("worker"), who.startswith("other")
    if route.needs == ANYONE:
        return RIGHTFUL
    if who.startswith("stranger") or is_worker != (route.needs == WORKER):
        return 401
    if route.needs == WORKER:
        return route.foreign if is_foreign else RIGHTFUL
    if route.needs == PERSON:
        return RIGHTFUL if who == PERSON else route.but.get("key", 403) if "key" in who else route.foreign
    if who.endswith("naming the project"):
        return 404
    if is_foreign:
        return 403 if route.needs == ADMIN else route.foreign
    ranks = [*ROLES, ADMIN]
    return RIGHTFUL if ranks.index(who.split("'")[0]) >= ranks.index(route.needs) else route.but.get(who, 403)


def test_each_operation_has_one_expectation_and_each_expectation_an_operation():
    assert sorted(route.operation for route in ROUTES) == sorted(OPERATIONS)


def test_the_document_names_the_credentials_that_each_operation_takes():
    schemes = {ANYONE: [], WORKER: ["cluster_token"]}
    for route in ROUTES:
        path, method = OPERATIONS[route.operation]
        named = [name for choice in DOCUMENT["paths"][path][method]["security"] for name in choice]
        assert named == schemes.get(route.needs, ["bearer", "cookie"]), route.line


@pytest.mark.parametrize("operation", OPERATIONS, ids=lambda found: " ".join(OPERATIONS[found][::-1]))
def test_only_the_rightful_get_through(operation, world, readers):
    route = next((route for route in ROUTES if route.operation == operation), None)
    assert route, "add an expectation to harness/routes.py"
    pair = readers if route.method == "GET" else Neighbours(world)
    shown = filled(route.shows, pair.victim)
    route.request(pair.victim)
    callers = pair.outsiders | pair.insiders
    if route.needs == PERSON:
        # These take no project, and a session that has signed out cannot ask again.
        callers = {who: caller for who, caller in callers.items() if "naming" not in who}
        callers[PERSON] = pair.victim.person
    rightful = [who for who in callers if expected(route, who) == RIGHTFUL]
    others = [who for who in callers if who not in rightful]
    assert rightful
    # A change may be possible only once. That it still is shows that no refused request made it.
    for who in others + (rightful if route.method == "GET" or route.needs == ANYONE else rightful[:1]):
        request = route.request(pair.victim)
        response = callers[who].request(**request)
        said = f"{who}: {response.status_code} {response.text[:500]}"
        assert response.status_code == (route.status if who in rightful else expected(route, who)), said
        check_against_openapi(response)
        # An admin's lists have all projects' items, and so many pages.
        if shown and (who != "admin's key" or route.needs == ADMIN):
            assert (response.is_success and shown in response.text) == (who in rightful), said
        if who in pair.outsiders and who not in rightful:
            sent = f"{request} {callers[who].headers}"
            assert not [text for text in pair.victim.texts() if text in response.text and text not in sent], (
                said
            )


def fine_tune(**fields):
    return Route(MEMBER, "POST /v1/fine_tuning/jobs", {"model": TINY, "training_file": "$own.file", **fields})


def command(**fields):
    return Route(MEMBER, "POST /v1/jobs", {"command": "true", **fields})


def filtering(line, **params):
    project = "$their.project_with_usage"
    return Route(OWNER, line, send={"params": {"project": project, **params}}, shows=project, foreign=200)


THEIR_CLUSTER = {"cluster": "$their.cluster"}
MLFLOW = [{"type": "mlflow", "mlflow": {"url": "$own.new.url", "secret": "$their.server_secret"}}]
# Requests in the caller's own project that name one thing of another's.
# fmt: off
BORROWINGS = [
    fine_tune(training_file="$their.file"),
    fine_tune(validation_file="$their.other_file"),
    fine_tune(model="$their.model"),
    fine_tune(model="$their.whole_model"),
    fine_tune(model="$their.alias"),
    fine_tune(from_checkpoint="$their.checkpoint"),
    fine_tune(compute=THEIR_CLUSTER),
    fine_tune(integrations=MLFLOW),
    command(code="$their.file"),
    command(code="$their.snapshot"),
    command(environment="$their.environment"),
    command(inputs={"x": {"file": "$their.file"}}),
    command(inputs={"x": {"job": "$their.finished_job"}}),
    command(inputs={"x": {"model": "$their.model"}}),
    command(secrets={"WORD": "$their.secret"}),
    command(compute=THEIR_CLUSTER),
    command(integrations=MLFLOW),
    Route(MEMBER, "POST /v1/jobs/$own.paused_job/resume", {"compute": THEIR_CLUSTER}),
    Route(MEMBER, "POST /v1/jobs/$own.finished_job/checkpoints/$their.checkpoint", {"pinned": True}),
    Route(VIEWER, "GET /v1/jobs/$own.finished_job/checkpoints/$their.checkpoint/files/$own.artifact"),
    Route(MEMBER, "POST /v1/files/imports", {"url": "$own.new.url", "secret": "$their.server_secret"}),
    Route(VIEWER, "GET /v1/files/$own.file/report",
          send={"params": {"validation_file": "$their.other_file"}}),
    Route(MEMBER, "POST /v1/uploads/$own.upload/complete", {"part_ids": ["$their.part"]}, foreign=400),
    Route(MEMBER, "POST /v1/models", {"files": "$their.adapter_files"}),
    Route(MEMBER, "POST /v1/models", {"files": "$own.adapter_files", "base_model": "$their.whole_model"}),
    Route(MEMBER, "POST /v1/models", {"files": "$own.adapter_files", **THEIR_CLUSTER}),
    Route(MEMBER, "POST /v1/model_aliases/$own.alias", {"model": "$their.model"}),
    Route(MEMBER, "POST /v1/deployments", {"model": "$own.whole_model", "compute": THEIR_CLUSTER}),
    Route(MEMBER, "POST /v1/deployments/$own.deployment", {"compute": THEIR_CLUSTER}, foreign=400),
    Route(VIEWER, "GET /v1/workspaces/$own.workspace/snapshots/$their.snapshot/archive"),
    Route(VIEWER, "GET /v1/workspaces/$own.workspace/snapshots/$their.snapshot/files"),
    Route(MEMBER, "POST /v1/webhook_endpoints/$own.endpoint/deliveries/$their.delivery/redeliver"),
    Route(OWNER, "POST /v1/api_keys", {"name": "test", "project_id": "$their.project"}),
    Route(OWNER, "POST /v1/projects/$own.project/members/$their.user", {"role": "member"}),
    Route(OWNER, "DELETE /v1/projects/$own.project/invitations/$their.invitation"),
    filtering("GET /v1/usage", group_by="project"),
    filtering("GET /v1/usage", group_by="project", format="csv"),
    filtering("GET /v1/audit_events"),
    Route(WORKER, "GET /worker/v1/attempts/$own.attempt/blobs/$their.file_hash"),
    Route(WORKER, "POST /worker/v1/attempts/$own.attempt/ending", ending(artifacts=["$their.output"]),
          foreign=409),
]
# fmt: on


@pytest.fixture(scope="module")
def borrowers(world):
    return Neighbours(world)


@pytest.mark.parametrize("route", BORROWINGS, ids=lambda route: route.line)
def test_a_request_can_name_only_its_own_projects_things(route, borrowers):
    own = borrowers.other
    caller = own.worker.caller if route.needs == WORKER else own.keys[route.needs]
    for their, status in (borrowers.victim, route.foreign), (own, 200):
        both = SimpleNamespace(own=own, their=their)
        response = caller.request(**route.request(both))
        assert response.status_code == status, response.text
        if route.shows:
            assert (filled(route.shows, both) in response.text) == (their is own)


def test_a_worker_reads_only_what_its_attempt_names(world):
    own = Holdings(world)
    stored = own.worker.upload(own.attempt, {"stray": b"in the project, but no input"})[0]
    route = f"/worker/v1/attempts/{own.attempt}/blobs"
    statuses = [
        own.worker.caller.request("GET", f"{route}/{sha}").status_code
        for sha in (stored["sha256"], own.file_hash)
    ]
    assert statuses == [404, 200]


def test_an_owner_cannot_make_an_instance_admins_key(readers):
    for who in "owner's key", "owner's session":
        response = readers.insiders[who].request(
            "POST", "/v1/api_keys", json={"name": "x", "instance_admin": True}
        )
        assert response.status_code == 403


@pytest.mark.parametrize("path", ["/sign-in", "/static/any/portal.css", "/docs/", "/openapi.json"])
def test_pages_are_the_same_for_everyone(path, readers):
    answers = [caller.request("GET", path) for caller in (readers.outsiders | readers.insiders).values()]
    assert {(answer.status_code, answer.content) for answer in answers} == {(200, answers[0].content)}


def test_forwarding_to_a_replica_takes_that_replicas_secret(world):
    pair = Neighbours(world)
    assert pair.victim.served_model and pair.other.served_model
    path = f"/internal/v1/replicas/{pair.victim.replica}/identity"
    for caller in *pair.outsiders.values(), *pair.insiders.values(), world.caller(pair.other.replica_secret):
        assert {caller.request(method, path).status_code for method in ("GET", "POST", "PUT")} == {401}
    admitted = world.caller(pair.victim.replica_secret).request("GET", path)
    assert "holds no tunnel" in admitted.json()["error"]["message"]
