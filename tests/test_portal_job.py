"""The job page, on jobs whose every step the test plays."""

import io
import json
import math
import random
import re
import time

import pytest
from PIL import Image
from playwright.sync_api import expect

from harness import people
from harness.browser import audit, tolerate
from harness.commands import archive
from harness.lessons import LESSONS
from harness.stage import Stage
from harness.tuning import Form
from harness.waiting import until
from harness.world import PAINTER, open_world

HOSTILE = "<img src=x onerror=alert(1)><script>alert(2)</script>"
SCRIPT = "#!/bin/bash\n#SBATCH --nodes=2\nsrun supervisor"
TABS = ["overview", "logs", "attempts", "checkpoints", "artifacts", "events", "preflight", "settings"]


@pytest.fixture(scope="module")
def world(tmp_path_factory, postgres, s3):
    with open_world(tmp_path_factory.mktemp("job-page"), postgres, s3) as running:
        yield running


@pytest.fixture
def stage(world):
    return Stage(world)


def learning(step):
    noise = random.Random(step)
    values = {"total_steps": 400, "learning_rate": 2e-4 * min(step / 20, 1 - step / 420)}
    values["train_loss"] = 0.6 + 1.9 * math.exp(-step / 60) + noise.gauss(0, 0.06)
    values |= {"grad_norm": noise.uniform(0.7, 1.1), "tokens_per_second": noise.gauss(41000, 400)}
    if step % 50 == 0:
        values |= {"full_valid_loss": 0.7 + 1.9 * math.exp(-step / 60), "full_valid_examples": 120}
    return values


def png(colour):
    Image.new("RGB", (8, 8), colour).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def html(client, job, tab="overview"):
    response = client.http.get(f"/jobs/{job}", params={"tab": tab})
    assert response.status_code == 200, response.text
    return response.text


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def open_tab(page, name):
    page.get_by_role("navigation", name="Job").get_by_role("link", name=name).click()
    expect(page.locator("#tabs [aria-current]")).to_have_text(name)
    page.wait_for_load_state()


def test_a_fine_tune_is_followed_through_a_pause_and_an_outage_to_its_results(stage, browse):
    job = stage.fine_tune(
        name="Support answers", experiment="tickets", compute={"nodes": 2, "gpus_per_node": 8}
    )
    spans = [{"text": "Who are you? ", "trained": False}, {"text": "Your assistant.", "trained": True}]
    stage.attempt(job).end(
        preflight={"examples": 1200, "steps": 400, "example": {"record": 1, "spans": spans}}
    )
    first = stage.attempt(job)
    first.report("progress", phase="submitted", script=SCRIPT, slurm_job_id="4711")
    first.report("progress", phase="pending", detail="Waiting for two free nodes.", blocked=False)
    page = browse(stage.team.add("member"), f"/jobs/{job}")
    status, figures = page.locator("#status"), page.locator("#figures")
    line = page.locator("[data-metric=train_loss] [data-points]").first
    expect(page.locator("#detail")).to_contain_text("Waiting for two free nodes.")
    expect(page.locator("#curves")).to_contain_text("No metrics")

    first.report("progress", phase="running", nodes=["gpu-01", "gpu-02"], allocated_at=time.time())
    first.steps(range(1, 161), learning)
    expect(line).to_have_attribute("data-points", "160")
    expect(figures).to_contain_text("160 of 400")
    expect(page.locator("#eta")).to_have_text("About 8 min left")

    first.save(150, {"model/adapter": b"early"}, train_loss=0.75)
    button(page, "Pause").click()
    stage.client.wait(job, "paused")
    first.end("suspended", cause="pause")
    button(page, "Resume").click()
    expect(status).to_have_text("Queued")

    tolerate(page, "net::ERR_")
    page.context.set_offline(True)
    second = stage.attempt(job).start(["gpu-03", "gpu-04"], resumed_from_step=150)
    second.steps(range(151, 301), learning)
    expect(page.locator("#toasts")).to_contain_text("Reconnecting")
    page.context.set_offline(False)
    expect(line).to_have_attribute("data-points", "300")
    expect(page.locator("#attempt-2")).to_contain_text("(10 lost)")
    expect(page.locator("#toasts")).to_be_empty()
    audit(page, "job-running")

    samples = [{"prompt": "Who are you?", "base": HOSTILE, "tuned": "Your support assistant."}]
    second.end(files={"model/adapter": b"late", "model/a #?%.html": HOSTILE.encode()}, samples=samples)
    model = stage.client.wait(job)["fine_tuned_model"]
    expect(page.locator("#samples")).to_contain_text(HOSTILE)
    tried = page.get_by_role("link", name="Try it").evaluate(
        "link => new URL(link.href).searchParams.get('model')"
    )
    assert tried == model
    assert not page.locator("[data-live]:not([data-live=''])").count(), "nothing polls any more"

    page.get_by_role("link", name="2 · Run").click()
    expect(page.locator("#attempt pre")).to_have_text(SCRIPT)
    audit(page, "job-attempts")

    open_tab(page, "Checkpoints")
    button(page, "Pin").click()
    expect(button(page, "Unpin")).to_be_visible()
    (checkpoint,) = stage.client.every(f"/v1/jobs/{job}/checkpoints")
    assert checkpoint["pinned"]
    audit(page, "job-checkpoints")

    open_tab(page, "Artifacts")
    with page.expect_download() as download:
        page.get_by_role("link", name="a #?%.html").click()
    assert download.value.path().read_text() == HOSTILE
    audit(page, "job-artifacts")

    open_tab(page, "Events")
    expect(page.locator("#events tbody tr").first).to_contain_text("The job succeeded")
    audit(page, "job-events")

    open_tab(page, "Settings")
    expect(page.get_by_role("link", name="data.jsonl")).to_have_attribute(
        "href", re.compile("/datasets/file-")
    )
    audit(page, "job-settings")

    open_tab(page, "Preflight")
    expect(page.locator("#preflight")).to_contain_text(re.compile(r"Examples\s*1,200"))
    expect(page.locator("#preflight .tokens mark")).to_have_css("border-bottom-width", "2px")
    audit(page, "job-preflight")

    clone = page.get_by_role("link", name="Clone").get_attribute("href")
    open_tab(page, "Checkpoints")
    page.get_by_role("link", name="Go on from here").click()
    assert clone in page.url
    heir = stage.client.job(Form(page).start())
    original, kept = (
        stage.client.job(job),
        ["name", "experiment", "compute", "method", "training_file", "seed"],
    )
    assert [heir[field] for field in kept] == [original[field] for field in kept]
    assert heir["from_checkpoint"] == checkpoint["id"]

    page.goto(f"/jobs/compare?id={job}&id={heir['id']}")
    labels = [f"Support answers (…{one[-4:]})" for one in (job, heir["id"])]
    expect(page.locator("th[data-job]")).to_have_text(labels)


def test_a_command_is_edited_fails_and_is_cloned_cancelled_and_deleted(stage, browse):
    request = {
        "env": {"A": 'one\n"two"'},
        "outputs": ["model"],
        "metadata": {"a.b": "c"},
        "experiment": "pets",
    }
    job = stage.command("python train.py \\\n  --fast", **request)
    attempt = stage.run(job)
    page = browse(stage.team.add("member"), f"/jobs/{job}")

    button(page, "Edit").click()
    page.get_by_label("Name").fill("x" * 200)
    tolerate(page, 400)
    button(page, "Save").click()
    expect(page.locator(".field-error")).to_contain_text("128")
    page.get_by_label("Name").fill("train-step")
    page.get_by_label("Priority").select_option("low")
    button(page, "Save").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("train-step")

    attempt.log("".join(f"line {number}\n" for number in range(100)) + "1%\r\x1b[31m99%\x1b[0m done\n")
    attempt.end("error", message='Traceback:\n  File "train.py", line 3\n\x1b[1mKeyError\x1b[0m: label')
    failure = page.get_by_role("region", name="The command failed")
    expect(failure.locator("p").first).to_have_text("KeyError: label")
    expect(failure).to_contain_text("Mend the command")
    expect(failure.locator("#log-end pre")).to_have_text(
        re.compile(r"^line 86\n.*line 99\n99% done$", re.DOTALL)
    )
    audit(page, "job-failed")
    listed = stage.client.http.get("/jobs").text
    assert ">KeyError: label<" in listed and "Traceback" not in listed

    button(page, "Clone").click()
    button(page.get_by_role("dialog"), "Clone").click()
    page.wait_for_url(lambda address: job not in address)
    twin = page.url.rsplit("/", 1)[1]
    original, copy = stage.client.job(job), stage.client.job(twin)
    asked = ["command", "name", "compute", "environment", *request]
    assert [copy[field] for field in asked] == [original[field] for field in asked]
    assert copy["compute"]["priority"] == "low"

    preparation = stage.attempt(twin)
    button(page, "Cancel job").click()
    button(page.get_by_role("dialog"), "Cancel job").click()
    expect(page.locator("#status")).to_have_text("Cancelled")
    preparation.end("cancelled")
    button(page, "Delete").click()
    button(page.get_by_role("dialog"), "Delete").click()
    page.wait_for_url("**/jobs")
    assert stage.client.http.get(f"/jobs/{twin}").status_code == 404


def test_the_log_is_followed_searched_and_paged_in_a_bounded_window(stage, browse):
    job = stage.command()
    attempt = stage.run(job, nodes=["gpu-01", "gpu-02"])
    page = browse(stage.team.add("viewer"), f"/jobs/{job}?tab=logs")
    log, lines = page.locator("#log"), page.locator("#log .lines")
    expect(log).to_contain_text("Nothing is logged yet.")

    attempt.log("from the script\n", node=None)
    attempt.log(f"\x1b[1;31mERROR\x1b[0m: \x1b]0;title\x07{HOSTILE}\n 1%|\r50%|##\r100%|####\r\n", node=1)
    expect(lines).to_have_count(2)
    assert lines.last.text_content() == f"ERROR: {HOSTILE}\n100%|####\n"
    expect(log.locator(".ansi-red.ansi-bold")).to_have_text("ERROR")
    audit(page, "job-logs")

    def stretch(number):
        return "".join(f"stretch {number} line {line} {'.' * 100}\n" for line in range(800))

    # One at a time, so that the window grows and must let go; then many at once.
    for numbers in [0], [1], [2], [3], [4], range(5, 12):
        for number in numbers:
            attempt.log(stretch(number))
        expect(lines.last).to_contain_text(f"stretch {numbers[-1]} line 799")
        assert len(log.text_content()) < 401_000
    until(lambda: log.evaluate("box => box.scrollHeight - box.scrollTop - box.clientHeight") < 4)

    oldest = int(lines.first.text_content().split()[1])
    button(page, "Earlier lines").click()
    expect(lines.first).to_contain_text(f"stretch {oldest - 1} line 0")
    expect(page.get_by_label("Follow")).not_to_be_checked()

    page.get_by_label("Search the log").fill("error: <IMG")
    expect(log.locator("mark")).to_have_text(["ERROR", ": ", "<img"])
    expect(log).not_to_contain_text("100%")
    button(page, "Show in context").click()
    expect(log).to_contain_text("100%|####")
    expect(log.locator("mark").first).to_be_in_viewport()
    button(page, "Later lines").click()
    expect(log).to_contain_text("stretch 1 line 0")

    page.get_by_label("Node").select_option(label="Batch script")
    expect(lines).to_have_text(["from the script"])
    page.reload()
    expect(lines).to_have_text(["from the script"])
    page.get_by_label("Search the log").fill("absent")
    expect(log).to_contain_text("No line holds that text.")


def test_pictures_are_shown_from_checkpoints_and_then_beside_the_base_model_s(stage, browse):
    files = {f"{n}.png": png((n, 0, 0)) for n in range(10)} | {f"{n}.txt": f"shade {n}" for n in range(10)}
    file = stage.client.upload(archive(files), "shades.tar.gz").id
    request = {"model": PAINTER, "method": {"type": "text_to_image"}, "sample_prompts": ["a red square"]}
    job = stage.fine_tune(training_file=file, **request)
    attempt = stage.run(job)
    attempt.save(5, {"model/adapter": b"early", "samples/0.png": png("orange")})
    page = browse(stage.team.add("viewer"), f"/jobs/{job}")

    def widths():
        page.locator("#samples").scroll_into_view_if_needed()
        return page.locator("#samples img").evaluate_all("all => all.map(picture => picture.naturalWidth)")

    expect(page.locator("#samples")).to_contain_text("a red square")
    until(lambda: widths() == [8])
    drawn = {"samples/base-0.png": png("grey"), "samples/0.png": png("red")}
    samples = [{"prompt": "a red square", "base": "samples/base-0.png", "tuned": "samples/0.png"}]
    attempt.end(files={"model/adapter": b"late", **drawn}, samples=samples)
    until(lambda: widths() == [8, 8])
    audit(page, "job-pictures")


def test_a_classifier_shows_its_scores_and_a_dry_run_its_preflight(stage):
    records = [{"text": f"text {number}", "label": "ab"[number % 2]} for number in range(40)]
    job = stage.fine_tune(records, method={"type": "text_classification"}, suffix="topics")
    assert ">topics</a>" in stage.client.http.get("/jobs").text
    attempt = stage.run(job)
    attempt.steps([1], lambda _: {"full_valid_loss": 0.25, "full_valid_accuracy": 0.925})
    attempt.steps(range(2, 100), lambda _: {"train_loss": 0.5})
    assert re.search(
        "Validation accuracy</dt><dd>92.5%.*Validation at step 1<", html(stage.client, job), re.DOTALL
    )

    rehearsal = stage.fine_tune(dry_run=True)
    found = {
        "examples": 1234,
        "script": SCRIPT,
        "sbatch_test": {"accepted": True, "answer": "Starts at noon"},
    }
    stage.attempt(rehearsal).end(preflight=found)
    page = html(stage.client, rehearsal)
    assert all(text in page for text in ["1,234", SCRIPT, "Starts at noon"]) and 'id="curves"' not in page


def test_every_tab_keeps_text_as_text_and_is_shown_by_role_and_project(stage, world):
    labels = {"name": HOSTILE, "experiment": HOSTILE, "metadata": {HOSTILE: HOSTILE}}
    command = stage.command(HOSTILE, env={"A": HOSTILE}, **labels)
    fine_tune = stage.fine_tune(LESSONS * 4, sample_prompts=[HOSTILE], **labels)
    viewer = stage.team.add("viewer", people.Team(stage.admin).add("owner"))
    outsider = Stage(world).client
    for job in command, fine_tune:
        attempt = stage.run(job, script=HOSTILE)
        attempt.log(HOSTILE + "\n")
        attempt.steps([1], lambda _: {HOSTILE: 1, f"full_valid_{HOSTILE}": 1, "full_valid_loss": 1})
        attempt.feed(
            json.dumps({"type": "message", "time": 1, "level": "warn", "message": HOSTILE}) + "\n",
            kind="events",
        )
        attempt.save(1, {"<img src=x>": b"1"})
        for tab in TABS:
            assert "/v1/jobs" not in "".join(re.findall('data-api="[^"]*', page := html(viewer, job, tab)))
            assert "/playground" not in page and "<img src=x" not in page, tab
        attempt.end("error", files={"<img src=x>.png": b"1"}, message=f"{HOSTILE}\n`{HOSTILE}`")
        for tab in TABS:
            assert "onerror" in (page := html(stage.client, job, tab)) and "<img src=x" not in page, tab
        assert outsider.http.get(f"/jobs/{job}").status_code == 404


def test_logs_are_read_from_either_end_and_searched_beyond_their_last_megabytes(stage):
    job = stage.command()
    attempt, client, route = stage.run(job), stage.client, f"/v1/jobs/{job}/logs"
    attempt.log("\x1b[32mÉCOLE\x1b[0m 100%_done\nécole 100 done\n", node=None)
    for number in range(40):
        attempt.log(f"{'x' * 150_000}\nstretch {number} 100 done\n")

    oldest_first = [stretch["id"] for stretch in client.every(route)]
    assert len(oldest_first) == 41
    assert [stretch["id"] for stretch in client.every(route, order="desc", limit=30)] == oldest_first[::-1]
    page = client.get(route, order="desc", page_bytes=200_000)
    assert [stretch["id"] for stretch in page["data"]] == oldest_first[:-3:-1] and page["has_more"]

    assert client.log(job, search="école 100%_", order="desc") == "\x1b[32mÉCOLE\x1b[0m 100%_done\n"
    assert client.log(job, search="100 DONE", limit=7).count("\n") == 41
    assert client.log(job, search="100 done", node=-1) == "école 100 done\n"
    for name, value in ("search", ""), ("search", "x" * 201), ("page_bytes", 0):
        assert client.refusal(400, "GET", route, params={name: value})["param"] == name
