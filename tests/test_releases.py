"""This build against the record of each release: its data opens, and its interfaces hold."""

import copy
import json
import tarfile

import httpx2
import pytest

from harness import backups, people, tuneryd
from harness.client import DOCUMENT, Client
from harness.lessons import ANSWERS
from harness.web import Hub
from harness.world import Caller
from releases import RECORDS, differences
from releases.names import public_names


@pytest.fixture(scope="module", params=RECORDS, ids=lambda record: record.name)
def record(request):
    return request.param


@pytest.fixture(scope="module")
def known(record):
    return json.loads((record / "answers.json").read_text())


@pytest.fixture(scope="module")
def url(record, known, tmp_path_factory):
    """Of `up`, on the release's data."""
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(record / "backup.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    backups.succeeds(
        "admin", "restore", folder / "backup", "--as", "replacement", "--data-dir", folder / "data"
    )
    with Hub() as hub:
        hub.publish(
            known["base"], {path.name: path.read_bytes() for path in sorted((folder / "base").iterdir())}
        )
        with tuneryd.standalone(folder, HF_ENDPOINT=hub.url, TUNERY_COLD_START_SECONDS="300") as up:
            yield up.client.url


def test_this_version_has_a_record():
    assert backups.succeeds("--version").split()[-1] in [record.name for record in RECORDS]


def test_what_it_stored_reads_the_same_and_its_credentials_work(known, url):
    held = known["held"]
    with httpx2.Client(base_url=url, trust_env=False, timeout=60) as http:
        answers = backups.answers(Caller(http, held["key"]), held["answers"])
        assert differences.between_answers(held["answers"], answers) == []
        assert backups.answers(Caller(http, **held["worker"]), held["secrets"]) == held["secrets"]
    assert people.post(url, "/v1/auth/sign_in", **held["sign_in"]).is_success


def test_its_paused_fine_tune_goes_on_as_its_unbroken_twin_did(known, url):
    trained = known["trained"]
    client, job = Client(url, trained["key"]), trained["paused_job"]
    [saved] = client.checkpoint_steps(job)
    client.post(f"/v1/jobs/{job}/resume")
    client.wait(job)
    assert client.runs(job)[-1]["resumed_from_step"] == saved
    # Another CPU or another torch rounds differently, and that grows with each step.
    losses, expected = dict(client.losses(job)), dict(trained["losses"])
    assert losses.keys() == expected.keys()
    for step in range(1, saved + 6):
        assert losses[step] == pytest.approx(expected[step], rel=0.01)


def test_its_adapter_is_served(known, url):
    client = Client(url, known["trained"]["key"])
    for question, answer in ANSWERS.items():
        reply = client.openai.chat.completions.create(
            model=known["trained"]["model"], messages=[{"role": "user", "content": question}], temperature=0
        )
        assert reply.choices[0].message.content == answer


def test_its_api_is_honoured(record):
    assert differences.between_documents(json.loads((record / "openapi.json").read_text()), DOCUMENT) == []


def test_its_commands_settings_and_python_names_are_kept(record):
    assert set((record / "names.txt").read_text().splitlines()) - public_names() == set()


def schema(document, name):
    return document["components"]["schemas"][name]


@pytest.mark.parametrize(
    ("change", "found"),
    [
        (lambda new: new["paths"].pop("/v1/usage"), "GET /v1/usage is no longer taken"),
        (lambda new: schema(new, "NewSecret")["properties"].pop("hosts"), "hosts is no longer taken"),
        (lambda new: schema(new, "NewSecret")["required"].append("hosts"), "hosts is now required"),
        (lambda new: schema(new, "NewSecret")["properties"]["name"].update(maxLength=3), "tighter bounds"),
        (lambda new: schema(new, "Role")["enum"].pop(), "role takes fewer values"),
        (lambda new: schema(new, "Deleted")["properties"].pop("id"), "id is no longer given"),
        (lambda new: schema(new, "Deleted")["required"].remove("id"), "id may now be missing"),
        (lambda new: schema(new, "Deleted")["properties"]["id"].update(type="integer"), "the type integer"),
        (lambda new: schema(new, "Role")["enum"].append("guest"), None),
        (lambda new: schema(new, "NewSecret")["properties"].update(note={"type": "string"}), None),
    ],
)
def test_a_break_of_the_api_is_noticed_and_an_addition_is_none(change, found):
    change(new := copy.deepcopy(DOCUMENT))
    breaks = differences.between_documents(DOCUMENT, new)
    assert any(found in each for each in breaks) if found else breaks == []


def test_a_changed_answer_is_noticed_and_a_new_field_is_not():
    old = {"data": [{"id": "a", "bytes": 5}]}
    assert differences.between_answers(old, {"data": [{"id": "a", "bytes": 5, "new": 1}]}) == []
    for data in [], [{"id": "a"}], [{"id": "a", "bytes": 6}]:
        assert len(differences.between_answers(old, {"data": data})) == 1
