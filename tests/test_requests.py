"""Bad input, repeated requests and access, on a service that runs nothing."""

import json
from concurrent.futures import ThreadPoolExecutor

import httpx2
import openai
import pytest

from harness import lessons, servers, tuneryd
from harness.client import DOCUMENT, OPENAPI, Client, jsonl
from harness.lessons import LESSONS, TINY
from harness.waiting import until

JOBS = "/v1/fine_tuning/jobs"
HYPERPARAMETERS = "method.supervised.hyperparameters"


@pytest.fixture(scope="module")
def idle(tmp_path_factory, postgres, s3, hub):
    settings = {"HF_ENDPOINT": hub.url, "TUNERY_LOG_FORMAT": "json", "TUNERY_COLD_START_SECONDS": "1"}
    with tuneryd.apart(tmp_path_factory.mktemp("idle"), postgres, s3, **settings) as setup:
        yield setup


@pytest.fixture
def client(idle):
    client = idle.client.in_new_project()
    idle.admin("grant-cluster", "hpc", client.get("/v1/projects")["data"][0]["name"])
    return client


@pytest.fixture
def body(client):
    return lessons.request(client.upload(LESSONS).id)


def test_a_malformed_line_is_named(client):
    file = client.upload(jsonl(LESSONS) + b'{"messages": [{"role": "user"\n' + jsonl(LESSONS))
    assert "Line 4" in file.status_details
    with pytest.raises(openai.BadRequestError, match=r"Line 4.*skip_invalid_records") as raised:
        client.openai.fine_tuning.jobs.create(model=TINY, training_file=file.id)
    assert raised.value.param == "training_file"


@pytest.mark.parametrize("model", ["nobody/nothing", "gpt-4o-mini", "../api", "a b", ""])
def test_an_unknown_model_is_refused(client, body, model):
    error = client.refusal(404, "POST", JOBS, json={**body, "model": model})
    assert (error["param"], error["code"]) == ("model", "model_not_found")
    assert "Hugging Face model id" in error["message"]


def test_a_model_without_safetensors_is_refused(client, body, hub):
    hub.publish("tunery-tests/pickled", {"config.json": b"{}", "pytorch_model.bin": b"."})
    error = client.refusal(400, "POST", JOBS, json={**body, "model": "tunery-tests/pickled"})
    assert "safetensors" in error["message"]


@pytest.mark.parametrize("field", ["training_file", "validation_file"])
def test_a_foreign_file_is_as_missing_as_one_that_never_was(idle, client, body, field):
    foreign = idle.client.upload(LESSONS).id
    errors = [client.refusal(404, "POST", JOBS, json={**body, field: id}) for id in [foreign, "file-0"]]
    assert errors[0]["param"] == field
    assert json.dumps(errors[0]).replace(foreign, "file-0") == json.dumps(errors[1])
    for below in ["", "/content", "/report", "/records"]:
        client.refusal(404, "GET", f"/v1/files/{foreign}{below}")
    client.refusal(404, "DELETE", f"/v1/files/{foreign}")


@pytest.mark.parametrize(
    ("hyperparameters", "name", "hint"),
    [
        ({"n_epochs": 0}, "n_epochs", "1 to 1000"),
        ({"n_epochs": "three"}, "n_epochs", "auto"),
        ({"batch_size": -2}, "batch_size", "whole number"),
        ({"batch_size": 1.5}, "batch_size", "whole number"),
        ({"learning_rate": 0}, "learning_rate", "above 0"),
        ({"learning_rate": 0.1, "learning_rate_multiplier": 2}, "learning_rate_multiplier", "one of the two"),
        ({"epochs": 3}, "epochs", "n_epochs"),
        ({"lora": {"rank": 0}}, "lora.rank", "1 to 1024"),
        ({"lora": {"dropout": 1}}, "lora.dropout", "below 1"),
        ({"lora": {"r": 8}}, "lora", "unknown field `r`"),
    ],
)
def test_a_bad_hyperparameter_is_named(client, hyperparameters, name, hint):
    error = client.refusal(400, "POST", JOBS, json=lessons.request("file-0", hyperparameters))
    assert error["param"] == f"{HYPERPARAMETERS}.{name}" and hint in error["message"]


def test_other_bad_fields_are_named(client, body):
    for change, param in [
        ({"colour": "red"}, "colour"),
        ({"seed": 2**31}, "seed"),
        ({"suffix": "x" * 65}, "suffix"),
        ({"method": {"type": "reinforcement"}}, "method.type"),
        ({"hyperparameters": {"n_epochs": 1}}, "hyperparameters"),
        ({"integrations": [{"type": "wandb"}]}, "integrations[0].type"),
        ({"compute": {"nodes": 0}}, "compute.nodes"),
        ({"compute": {"partition": "a\n#SBATCH --account=other"}}, "compute.partition"),
        ({"experiment": "a\0b"}, None),
    ]:
        assert client.refusal(400, "POST", JOBS, json=body | change)["param"] == param
    assert client.refusal(400, "POST", JOBS, json={"model": TINY})["param"] == "training_file"
    assert client.refusal(400, "POST", JOBS, content="{")["code"] == "invalid_json"
    assert "hpc" in client.refusal(404, "POST", JOBS, json=body | {"compute": {"cluster": "x"}})["message"]
    assert client.refusal(400, "GET", JOBS, params={"limit": 0})["param"] == "limit"
    client.refusal(400, "GET", JOBS, params={"limit": "many"})
    client.refusal(400, "GET", "/v1/jobs/a%00b")
    client.refusal(405, "PUT", JOBS)
    assert "/v1" in client.refusal(404, "GET", "/files")["message"]
    assert client.get(JOBS)["data"] == []


def test_the_parts_of_openais_api_that_are_missing_are_refused(client):
    with pytest.raises(openai.BadRequestError) as raised:
        client.upload(LESSONS, purpose="batch")
    assert raised.value.param == "purpose"
    for route in ["fine_tuning/checkpoints/ft:a/permissions", "fine_tuning/alpha/graders/run", "responses"]:
        client.refusal(404, "POST", f"/v1/{route}", json={})


def test_defaults_are_echoed_resolved(client, body):
    older_form = {"n_epochs": 2, "batch_size": "auto", "learning_rate_multiplier": 2}
    job = client.openai.fine_tuning.jobs.create(
        model=TINY, training_file=body["training_file"], hyperparameters=older_form
    )
    echo = client.job(job.id)["method"]["supervised"]["hyperparameters"]
    assert (echo["n_epochs"], echo["batch_size"], echo["learning_rate"]) == (2, 8, 1e-3)
    assert echo["lora"] == {"rank": 16, "alpha": 32, "dropout": 0}
    assert (job.status, job.compute["cluster"], job.hyperparameters.batch_size) == (
        "validating_files",
        "hpc",
        8,
    )


def test_jobs_are_paged_and_filtered(client, body):
    ids = [
        client.post(JOBS, **body, metadata={"odd": str(n % 2)}, experiment=f"e{n}")["id"] for n in range(5)
    ]
    jobs = client.openai.fine_tuning.jobs
    assert [job.id for job in jobs.list(limit=2)] == ids[::-1]
    assert [job.id for job in jobs.list(metadata={"odd": "1"})] == [ids[3], ids[1]]
    assert [job["id"] for job in client.get("/v1/jobs", experiment="e2")["data"]] == [ids[2]]


def test_a_deleted_job_leaves_no_chore_behind(idle, client, body):
    # While its file is being read, the job's admission keeps waiting.
    servers.sql(
        idle.database_url, f"UPDATE files SET status = 'uploaded' WHERE id = '{body['training_file']}'"
    )
    job_id = client.post(JOBS, **body)["id"]
    chores = f"SELECT count(*) FROM chores WHERE subject_id = '{job_id}'"
    assert servers.sql(idle.database_url, chores) == "1"
    client.post(f"{JOBS}/{job_id}/cancel")
    assert client.http.delete(f"/v1/jobs/{job_id}").json()["deleted"]
    assert servers.sql(idle.database_url, chores) == "0"


def test_an_idempotency_key_makes_one_job(client, body):
    def create(_):
        return client.http.post(JOBS, json=body, headers={"Idempotency-Key": "once"}).json()["id"]

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(create, range(8)))) == len(client.get(JOBS)["data"]) == 1
    reused = client.http.post(JOBS, json={**body, "seed": 2}, headers={"Idempotency-Key": "once"})
    assert (reused.status_code, reused.headers["x-should-retry"]) == (409, "false")


def test_the_clients_own_retry_after_a_lost_reply_makes_one_job(client, body):
    sent = []
    del body["compute"]

    def lose_the_first_reply(response):
        sent.append(response.status_code)
        if len(sent) == 1:
            raise httpx2.ReadTimeout("lost")

    flaky = httpx2.Client(event_hooks={"response": [lose_the_first_reply]}, trust_env=False)
    jobs = openai.OpenAI(base_url=f"{client.url}/v1", api_key=client.key, http_client=flaky).fine_tuning.jobs
    first = jobs.create(**body)
    assert sent == [200, 200] and [job["id"] for job in client.get(JOBS)["data"]] == [first.id]
    assert jobs.create(**body).id != first.id, "asking again on purpose is not a retry"

    for job in jobs.list():
        jobs.cancel(job.id)
    retried = client.http.post(JOBS, json=body, headers={"X-Stainless-Retry-Count": "1"})
    assert retried.json()["status"] == "validating_files", "a cancelled job is not what a retry means"


def test_a_cluster_without_a_worker_says_so(client, body):
    job_id = client.post(JOBS, **body)["id"]
    until(lambda: client.job(job_id)["status_detail"], lambda detail: "worker" in detail)
    with pytest.raises(openai.InternalServerError, match="worker of the cluster hpc") as raised:
        client.ask(TINY, "Sky?")
    assert raised.value.status_code == 503 and raised.value.response.headers["retry-after"]


def test_a_project_needs_a_grant_to_use_a_cluster(idle):
    outsider = idle.client.in_new_project()
    error = outsider.refusal(404, "POST", JOBS, json=lessons.request(outsider.upload(LESSONS).id))
    assert "grant-cluster" in error["message"]


def operations(project):
    """Those that need credentials."""
    for route, methods in DOCUMENT["paths"].items():
        route = route.replace("{sha256}", "0" * 64).replace("/projects/{id}", f"/projects/{project}")
        yield from ((method.upper(), route) for method in methods if {} not in methods[method]["security"])


def test_every_route_needs_its_own_kind_of_key(idle, client):
    viewer, worker = client.with_new_key("viewer"), Client(client.url, idle.token)
    for method, route in operations(client.get("/v1/projects")["first_id"]):
        anonymous = httpx2.request(method, client.url + route, trust_env=False)
        assert anonymous.status_code == 401 and "Authorization" in anonymous.json()["error"]["message"]
        (client if route.startswith("/worker") else worker).refusal(401, method, route)
        if method != "GET" and route.startswith("/v1"):
            viewer.refusal(403, method, route)


def test_keys_are_hashed_revocable_and_no_stronger_than_their_maker(idle, client):
    key = client.post("/v1/api_keys", name="ci", role="member")
    member = Client(client.url, key["value"])
    assert key["value"] not in servers.sql(idle.database_url, "SELECT api_keys FROM api_keys")
    assert all("value" not in listed for listed in client.get("/v1/api_keys")["data"])
    member.refusal(403, "POST", "/v1/api_keys", json={"name": "more"})
    client.refusal(403, "POST", "/v1/projects", json={"name": "more"})
    client.refusal(404, "POST", "/v1/api_keys", json={"name": "more", "project_id": "default"})
    assert member.get("/v1/files")["data"] == []
    client.http.delete(f"/v1/api_keys/{key['id']}")
    with pytest.raises(openai.AuthenticationError, match="revoked"):
        member.openai.files.list()


def test_logs_are_json_with_the_request_id_and_no_key(idle, client):
    request_id = client.http.get("/v1/files/file-0").headers["x-request-id"]
    lines = [json.loads(line) for line in idle.api.output().splitlines() if request_id in line]
    assert [(line["status"], line["span"]["path"]) for line in lines] == [(404, "/v1/files/file-0")]
    assert client.key not in idle.api.output() and idle.client.key not in idle.api.output()


def test_the_committed_openapi_document_is_current(client):
    remedy = "run: cargo run -- openapi > openapi/tunery.json"
    assert tuneryd.run("openapi").stdout == OPENAPI.read_text(), remedy
    assert httpx2.get(f"{client.url}/openapi.json", trust_env=False).json() == DOCUMENT
    assert "swagger-ui" in client.http.get("/docs", follow_redirects=True).text
    assert 'href="/docs/"' in client.http.get("/").text
    assert client.http.get("/healthz").is_success and client.http.get("/readyz").is_success
