"""/metrics, and the dashboard and alerts that read it."""

import json
import re
import secrets
import subprocess
import time

import httpx2
import pytest
import yaml

from harness import servers, tuneryd
from harness.holdings import Holdings
from harness.pretend_worker import delivery, ending
from harness.prometheus import DEPLOY, Prometheus, Scrape, query
from harness.routes import OWNER
from harness.waiting import until
from harness.web import Page
from harness.world import Caller, open_world

TOKEN = secrets.token_hex(16)
GIB = 1 << 30
ALERTS = [
    rule
    for group in yaml.safe_load((DEPLOY / "prometheus/alerts.yml").read_text())["groups"]
    for rule in group["rules"]
]
PANELS = json.loads((DEPLOY / "grafana/tunery.json").read_text())["panels"]


@pytest.fixture(scope="module")
def world(tmp_path_factory, postgres, s3):
    with open_world(tmp_path_factory.mktemp("metrics"), postgres, s3, TUNERY_METRICS_TOKEN=TOKEN) as running:
        yield running


def scrape(world):
    return Scrape(world.caller(TOKEN))


def gpu_job(team, gpus=2):
    """One whose environment has been built."""
    compute = {"gpus_per_node": gpus, "cluster": team.cluster}
    job = team.keys[OWNER].post("/v1/jobs", json={"command": "true", "compute": compute})["id"]
    team.worker.finish(team.worker.assigned(job), {})
    return job


def gpu(percent, celsius=50):
    memory = {"memory_bytes": GIB, "memory_total_bytes": 4 * GIB}
    return {
        "index": 0,
        "utilization_percent": percent,
        "temperature_celsius": celsius,
        "power_watts": 99,
        **memory,
    }


def sample(team, attempt, *samples):
    text = "".join(json.dumps({"time": time.time(), "node": "forged", **one}) + "\n" for one in samples)
    team.worker.caller.post("/worker/v1/feeds", json=delivery(attempt, text, kind="telemetry", node=0))


def call_model(team):
    model = team.served_model
    as_replica = team.new.server.answer
    reply = Page(b"{}", headers={"Content-Type": "application/json", "tunery-usage": "7 3 0"})
    team.new.server.answer = lambda request: as_replica(request) if request.path == "/identity" else reply
    question = {"model": model, "messages": [{"role": "user", "content": "Hi"}]}
    team.keys[OWNER].post("/v1/chat/completions", json=question)


def test_the_token_opens_the_metrics_and_nothing_else(world):
    assert scrape(world)("database_up") == 1
    for path in "/v1/jobs", "/v1/clusters", "/worker/v1/identity":
        assert world.caller(TOKEN).request("GET", path).status_code == 401
    for wrong in None, TOKEN[:-1], TOKEN + "0":
        assert world.caller(wrong).request("GET", "/metrics").status_code == 401


def test_requests_are_counted_by_template_so_that_no_client_makes_new_series(world):
    def wander():
        word = secrets.token_hex(4)
        world.admin.request("GET", f"/v1/jobs/job-{word}")
        world.admin.request("GET", f"/v1/{word}")
        world.admin.request(f"X{word.upper()}", "/v1/jobs")
        return scrape(world)

    def series(page):
        return [(name, labels) for name, labels, _ in page.samples if name.startswith("http_")]

    scrape(world)
    before, after = wander(), wander()
    assert len(series(after)) == len(series(before))
    for labels in (
        {"method": "GET", "route": "/v1/jobs/{id}", "status": "404"},
        {"method": "GET", "route": "none", "status": "404"},
        {"method": "other", "route": "/v1/jobs", "status": "405"},
    ):
        assert after("http_requests_total", **labels) == before("http_requests_total", **labels) + 1


def test_a_job_is_followed_through_the_queue_to_its_outcome(world):
    team = Holdings(world)
    here = {"cluster": team.cluster}
    run = {"kind": "run", **here}
    assert scrape(world)("attempts_ended_total", outcome="preempted", **run) == 0

    job = gpu_job(team)
    attempt = team.worker.assigned(job)
    page = scrape(world)
    assert page("queue_depth", **here) == page("queue_depth", stage="staging", **here) == 1
    assert page("queue_gpus", **here) == 2 and page("allocated_gpus", **here) == 0
    aging = f"UPDATE attempts SET not_before = now() - interval '2 hours' WHERE id = '{attempt}'"
    servers.sql(world.service.database_url, aging)
    assert 7200 <= scrape(world)("queue_oldest_seconds", **here) < 10_800

    # A restarted worker repeats its reports.
    team.worker.start(job)
    team.worker.start(job)
    page = scrape(world)
    assert page("queue_depth", **here) == page("queue_oldest_seconds", **here) == 0
    assert (page("attempts_running", **run), page("allocated_gpus", **run)) == (1, 2)
    assert [page("queue_wait_seconds_bucket", le=le, **run) for le in ("3600.0", "10800.0")] == [0, 1]

    for _ in range(2):
        team.worker.caller.request("POST", f"/worker/v1/attempts/{attempt}/ending", json=ending("preempted"))
    page = scrape(world)
    assert (
        page("attempts_ended_total", **run) == page("attempts_ended_total", outcome="preempted", **run) == 1
    )
    assert page("allocated_gpus", **here) == 0


def test_gpus_are_summed_by_node_from_the_newest_samples_whatever_a_job_writes(world):
    team = Holdings(world)
    node = {"cluster": team.cluster, "node": "n1"}
    jobs = [gpu_job(team) for _ in range(5)]
    first, second, silent, garbled, stale = (team.worker.start(job) for job in jobs)
    sample(team, first, {"gpus": [gpu(0), gpu(0)]}, {"gpus": [gpu(100), gpu(50, celsius=80)]})
    sample(team, second, {"gpus": [gpu(90)]})
    sample(team, silent, {"gpus": [dict.fromkeys(gpu(0))]})
    sample(team, garbled, {"gpus": [{"utilization_percent": "all"}, 7]})
    sample(team, stale, {"gpus": [gpu(0)], "time": time.time() - 3600})
    page = scrape(world)
    assert page("node_sampled_gpus", **node) == 4
    assert page("node_gpu_utilization_ratio", **node) == pytest.approx(0.8)
    assert page("node_gpu_memory_used_bytes", **node) == 3 * GIB
    assert page("node_gpu_temperature_celsius", **node) == 80
    assert not [text for text in ["forged", team.project, *jobs] if text in page.text]

    for attempt in first, second, silent, garbled, stale:
        team.worker.finish(attempt, {})
    assert scrape(world)("node_sampled_gpus", **node) is None


def test_prometheus_scrapes_two_processes_and_the_dashboard_and_alerts_find_their_series(world, tmp_path):
    team = Holdings(world)
    sample(team, team.worker.start(gpu_job(team, gpus=3)), {"gpus": [gpu(40)]})
    assert team.delivery
    call_model(team)
    metered = [f"inference_{what}_total" for what in ("answers", "input_tokens", "output_tokens")]
    page = until(lambda: scrape(world), lambda page: list(map(page, metered)) == [1, 7, 3])
    until(lambda: scrape(world)("webhook_tries_total", result="delivered"))
    assert team.served_model not in page.text

    def selectors(expression):
        return re.findall(r"\b(?:tunery_\w+|up)\b(?:\{[^}]*\})?", expression)

    def filled(expression):
        return expression.replace("$cluster", team.cluster).replace("$__rate_interval", "1m")

    drawn = {
        (panel["title"], target["legendFormat"]): filled(target["expr"])
        for panel in PANELS
        for target in panel.get("targets", [])
    }
    second, other = world.service.another_api()
    with second, Prometheus(tmp_path, TOKEN, world.service.client.url, other.url) as prometheus:
        url = prometheus.url
        until(lambda: query(url, "tunery_database_up"), lambda found: found == [1, 1])
        for expression in drawn.values():
            until(lambda expression=expression: (expression, query(url, expression)), lambda got: got[1])
        assert query(url, drawn["GPUs", "{{cluster}} held by Tunery"]) == [3]
        assert query(url, drawn["Utilization of jobs' GPUs", "{{cluster}} {{node}}"]) == [0.4]
        assert query(url, "sum(tunery_inference_output_tokens_total)") == [3]

        for rule in ALERTS:
            assert selectors(rule["expr"]), rule
            for selector in selectors(rule["expr"]):
                # No request has failed here.
                assert query(url, selector.replace('"5.."', '"2.."')), selector


def test_the_docs_list_every_metric_and_alert(world):
    team = Holdings(world)
    sample(team, team.worker.start(gpu_job(team)), {"gpus": [gpu(1)]})
    kinds = re.findall(r"^# TYPE tunery_(\w+) (\w+)", scrape(world).text, re.M)
    served = {name + "_total" * (kind == "counter") for name, kind in kinds}
    text = (DEPLOY.parent / "docs/monitoring.md").read_text()
    listed = set(re.findall(r"`(\w+)`", "".join(re.findall(r"^\| (`[^|]*)", text, re.M))))
    assert listed == served | {rule["alert"] for rule in ALERTS}


def test_without_its_database_a_process_still_answers_and_says_so(tmp_path, postgres, s3):
    service = tuneryd.Apart(tmp_path, postgres, s3, TUNERY_METRICS_TOKEN=TOKEN)
    name = service.database_url.rpartition("/")[2]
    with service.api, httpx2.Client(base_url=service.client.url, timeout=60, trust_env=False) as http:
        servers.sql(postgres.admin_url, f"DROP DATABASE {name} WITH (FORCE)")
        page = Scrape(Caller(http, TOKEN))
    assert page("database_up") == 0 and page("build_info") == 1
    assert page("webhooks_pending") is None


def test_promtool_passes_each_alert_when_quiet_and_when_firing():
    for words in ["check", "rules", "alerts.yml"], ["test", "rules", "alerts.test.yml"]:
        result = subprocess.run(
            ["promtool", *words], cwd=DEPLOY / "prometheus", capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout + result.stderr
    tests = yaml.safe_load((DEPLOY / "prometheus/alerts.test.yml").read_text())["tests"]
    tried = {(case["alertname"], "exp_alerts" in case) for test in tests for case in test["alert_rule_test"]}
    assert tried == {(rule["alert"], fires) for rule in ALERTS for fires in (False, True)}
