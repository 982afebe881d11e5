"""Jobs' settings, metrics and ends, as a real MLflow server comes to hold them."""

import base64
import shlex
import signal

import pytest

from harness import lessons, servers, tuneryd
from harness.mlflow import Mlflow, Relay
from harness.receiver import SETTINGS, Endpoint, Receiver
from harness.waiting import until
from harness.web import Page

# Logs half of its steps, and the rest once a file exists.
TWO_HALVES = """
import pathlib, sys, time
from tunery import job
for step in range(1, 1201):
    while step == 601 and not pathlib.Path(sys.argv[1]).exists():
        time.sleep(0.05)
    job.log(step=step, loss=1 / step)
job.log(step=1201, **{"acc@1": 1, "../up//": 2, "損失": 3, "long" * 100: 4})
"""


@pytest.fixture(scope="module")
def mlflow(tmp_path_factory):
    with Mlflow(tmp_path_factory.mktemp("mlflow")) as server:
        yield server


@pytest.fixture(scope="module")
def tracked(tmp_path_factory, postgres, hub):
    url = postgres.new_database()
    settings = {"HF_ENDPOINT": hub.url, "DATABASE_URL": url, **SETTINGS}
    with tuneryd.standalone(tmp_path_factory.mktemp("tracked"), **settings) as setup:
        setup.database_url = url
        yield setup


@pytest.fixture
def client(tracked):
    return tracked.client


def to(server, **settings):
    return [{"type": "mlflow", "mlflow": {"url": server.url, **settings}}]


def store_secret(client, name, value, server):
    client.post("/v1/secrets", name=name, value=value, hosts=[server.url.split("/")[2]])


def integration(client, job_id, accept=lambda shown: shown["status"] == "finished"):
    return until(lambda: client.job(job_id)["integrations"][0], accept)


def test_a_fine_tune_is_one_run_with_its_resolved_settings_and_every_step(client, mlflow):
    fields = {"experiment": "lessons", "name": "first try", "metadata": {"ticket": "7"}}
    with Receiver() as receiver:
        webhook = Endpoint(client, receiver)
        settings = {"max_steps": 6, "checkpoint_every_steps": 4}
        job_id = lessons.start(client, settings, integrations=to(mlflow), **fields)
        job = client.wait(job_id)
        story = dict(webhook.story(job_id))
        client.openai.webhooks.delete(webhook.id)
    shown = integration(client, job_id)

    [run] = mlflow.runs("lessons")
    info, params, tags = run["info"], run["params"], run["tags"]
    assert (info["run_id"], info["run_name"], info["status"]) == (shown["run_id"], "first try", "FINISHED")
    assert (info["start_time"] // 1000, info["end_time"] // 1000) == (job["created_at"], job["finished_at"])
    assert shown["run_url"] == f"{mlflow.url}/#/experiments/{info['experiment_id']}/runs/{info['run_id']}"
    assert (shown["mlflow"]["experiment"], shown["last_error"]) == ("lessons", None)
    assert (params["model"], params["method"], params["max_steps"]) == (lessons.TINY, "supervised", "6")
    assert float(params["learning_rate"]) == job["hyperparameters"]["learning_rate"]
    assert int(params["lora.rank"]) == job["hyperparameters"]["lora"]["rank"]
    assert (tags["tunery.job_id"], tags["tunery.metadata.ticket"]) == (job_id, "7")
    assert tags["tunery.fine_tuned_model"] == job["fine_tuned_model"]
    assert mlflow.history(info["run_id"], "train_loss") == client.losses(job_id)
    assert len(client.losses(job_id)) == 6

    # The same run shows a fine-tune's webhooks, which saves another.
    assert list(story) == [f"fine_tuning.job.{news}" for news in ["started", "checkpoint_saved", "succeeded"]]
    assert story["fine_tuning.job.succeeded"]["fine_tuned_model"] == job["fine_tuned_model"]


def test_lost_answers_an_outage_and_a_kill_lose_nothing_and_make_no_second_run(
    tracked, client, mlflow, tmp_path
):
    with Relay(mlflow, "Bearer t0ken") as relay:
        relay.loses = {"runs/create"}
        store_secret(client, "token", "t0ken\n", relay)
        command = shlex.join(["python", "-c", TWO_HALVES, str(tmp_path / "go")])
        integrations = to(relay, experiment="it's flaky", secret="token")
        job_id = client.post("/v1/jobs", command=command, env={"KEY": "mine"}, integrations=integrations)[
            "id"
        ]
        run_id = integration(client, job_id, lambda shown: shown["run_id"])["run_id"]
        until(lambda: len(mlflow.history(run_id, "loss")), lambda count: count == 600)

        relay.is_down = True
        (tmp_path / "go").touch()
        client.wait(job_id)
        assert "502" in integration(client, job_id, lambda shown: shown["last_error"])["last_error"]
        tracked.api.stop(signal.SIGKILL)
        relay.is_down, relay.loses = False, relay.loses | {"metrics"}
        tracked.api.start()
        assert integration(client, job_id)["last_error"] is None and not relay.loses

    [run] = mlflow.runs("it's flaky")
    assert (run["info"]["run_id"], run["info"]["status"]) == (run_id, "FINISHED")
    assert mlflow.history(run_id, "loss") == [(step, pytest.approx(1 / step)) for step in range(1, 1201)]
    del run["metrics"]["loss"]
    assert run["metrics"] == {"acc_1": 1, "_./up": 2, "u640du5931": 3, ("long" * 100)[:250]: 4}
    assert run["params"]["command"] == command and "mine" not in str(run)
    assert sum(b'"metrics"' in request.body for request in relay.requests) < 100
    assert client.outcomes(job_id) == [("prepare", "completed"), ("run", "completed")]


def test_a_wrong_password_is_shown_and_mending_it_brings_the_failed_and_the_cancelled(client, mlflow):
    with Relay(mlflow, f"Basic {base64.b64encode(b'ada:right').decode()}") as relay:
        store_secret(client, "password", "wrong", relay)
        integrations = to(relay, secret="password", username="ada")
        failed = client.post("/v1/jobs", command="exit 3", integrations=integrations)["id"]
        cancelled = client.post("/v1/jobs", command="sleep 600", integrations=integrations)["id"]
        client.post(f"/v1/jobs/{cancelled}/cancel")
        assert "401" in integration(client, failed, lambda shown: shown["last_error"])["last_error"]
        store_secret(client, "password", "right", relay)
        integration(client, failed), integration(client, cancelled)
    runs = {run["info"]["run_name"]: run for run in mlflow.runs("tunery")}
    assert {name: run["info"]["status"] for name, run in runs.items()} == {
        failed: "FAILED",
        cancelled: "KILLED",
    }
    assert runs[failed]["tags"]["tunery.error.code"] == "command_failed"


def test_a_server_that_is_not_mlflow_is_given_up_a_week_after_the_job(tracked, client):
    with Receiver(lambda _: Page(b"<html>")) as stranger:
        job_id = client.post("/v1/jobs", command="true", integrations=to(stranger))["id"]
        client.wait(job_id)
        shown = integration(client, job_id, lambda shown: shown["last_error"])
        assert shown["status"] == "forwarding" and "does not answer as MLflow does" in shown["last_error"]
        ended = f"UPDATE jobs SET finished_at = now() - interval '8 days' WHERE id = '{job_id}'"
        servers.sql(tracked.database_url, ended)
        assert integration(client, job_id, lambda shown: shown["status"] == "abandoned")["last_error"]


def test_bad_integrations_are_refused_for_both_kinds_of_job(client):
    client.post("/v1/secrets", name="unbound", value="t0ken")
    fine_tune = lessons.request(client.upload(lessons.LESSONS).id)
    with Receiver() as server, Receiver(host="127.0.0.1") as private:
        store_secret(client, "bound", "t0ken", server)
        for status, param, integrations in [
            (400, "[0].type", [{"type": "wandb", "wandb": {"project": "mine"}}]),
            (400, "[0].mlflow", [{"type": "mlflow"}]),
            (400, "[0].mlflow.url", to(private)),
            (400, "[0].mlflow.url", to(server, url=f"http://localhost:{private.port}")),
            (400, "[0].mlflow.url", to(server, url=f"{server.url}/#/experiments/1")),
            (400, "[1].mlflow.url", to(server) * 2),
            (400, "", to(server) * 6),
            (400, "[0].mlflow.experiment", to(server, experiment=" ")),
            (400, "[0].mlflow.secret", to(server, username="ada")),
            (400, "[0].mlflow.secret", to(server, secret="unbound")),
            (404, "[0].mlflow.secret", to(server, secret="missing")),
        ]:
            for route, body in ("/v1/jobs", {"command": "true"}), ("/v1/fine_tuning/jobs", fine_tune):
                error = client.refusal(status, "POST", route, json=body | {"integrations": integrations})
                assert error["param"] == f"integrations{param}"
        assert server.requests == private.requests == []
    reader = {"command": "echo $TOKEN", "secrets": {"TOKEN": "bound"}}
    assert client.refusal(400, "POST", "/v1/jobs", json=reader)["code"] == "secret_not_allowed"
