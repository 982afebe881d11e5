"""From a file to a tuned model, in a browser alone."""

import re

from playwright.sync_api import expect

from faults.gates import Gates
from harness import profiles, tuneryd
from harness.browser import audit
from harness.lessons import ANSWERS, MEMORISE, TINY

TABLE = "heard,said\n" + "".join(f"{question},{answer}\n" for question, answer in ANSWERS.items())


def press(page, name, role="button"):
    page.get_by_role(role, name=name, exact=True).first.click()


def shows_status(page, status):
    expect(page.locator("main .badge").first).to_have_attribute("data-state", status, timeout=300_000)


def shows_steps(page, count):
    line = page.locator("[data-metric=train_loss] [data-points]").first
    expect(line).to_have_attribute("data-points", str(count), timeout=300_000)


def upload_and_map(page):
    press(page, "Datasets", "link")
    table = {"name": "riddles.csv", "mimeType": "text/csv", "buffer": TABLE.encode()}
    page.get_by_label("Choose files").set_input_files(table)
    expect(page.get_by_role("heading", name="This file needs a mapping")).to_be_visible()
    for field, choice in ("Layout", "alpaca"), ("Instruction", "heard"), ("Output", "said"):
        page.get_by_role("combobox", name=field, exact=True).select_option(choice)
    press(page, "Read with this mapping")
    expect(page.get_by_role("link", name="Fine-tune", exact=True)).to_be_visible()
    audit(page, "journey-dataset")


def start(page):
    press(page, "Fine-tune", "link")
    typed = {"Base model": TINY, "Steps": MEMORISE["max_steps"], "Learning rate": MEMORISE["learning_rate"]}
    for label, value in typed.items():
        page.get_by_label(label, exact=True).fill(str(value))
    press(page, "Run preflight")
    expect(page.locator("#preflight")).to_have_attribute("data-state", "done", timeout=300_000)
    audit(page, "journey-preflight")
    press(page, "Start fine-tune")
    page.wait_for_url(re.compile("/jobs/ftjob-"))


def follow(page, gates):
    """The job reports each step only when it is let."""
    for steps in 10, 40:
        gates.order_others(through=steps)
        shows_steps(page, steps)
    audit(page, "journey-running")
    press(page, "Pause")
    shows_status(page, "paused")
    gates.order_others(through=MEMORISE["max_steps"])
    press(page, "Resume")
    shows_status(page, "succeeded")
    shows_steps(page, MEMORISE["max_steps"])
    audit(page, "journey-succeeded")


def chat(page):
    page.locator("main a[href^='/playground?model=']").first.click()
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Most tokens").fill("12")
    page.get_by_label("Message", exact=True).fill("Sky?")
    press(page, "Send")
    tuned, base = (page.get_by_role("region", name=f"{side} model") for side in ("Tuned", "Base"))
    for side in tuned, base:
        expect(side.locator(".answer")).to_have_attribute("data-state", "done", timeout=300_000)
    expect(tuned.locator(".answer .text")).to_have_text(ANSWERS["Sky?"])
    expect(base.locator(".answer")).not_to_contain_text(ANSWERS["Sky?"])
    audit(page, "journey-playground")


def test_a_newcomer_tunes_a_model_and_chats_with_it(browse, hub, tmp_path):
    gates, profile = Gates(tmp_path / "gates"), tmp_path / "local.toml"
    gates.order_others(through=0)
    profile.write_text(profiles.toml({"env": gates.env | {"OMP_NUM_THREADS": "1"}}))
    settings = {"HF_ENDPOINT": hub.url, "TUNERY_COLD_START_SECONDS": "300"}
    with tuneryd.standalone(tmp_path, "--local-profile", profile, **settings) as up:
        page = browse(up.client, re.search(r"http\S+token=\S+", up.api.output())[0], signed_in=False)
        press(page, "Continue")
        expect(page.get_by_role("button", name="Use a sample dataset")).to_be_visible()
        upload_and_map(page)
        start(page)
        follow(page, gates)
        chat(page)
        page.goto("about:blank")
        (job,) = up.client.every("/v1/jobs")
        assert [run["outcome"] for run in up.client.runs(job["id"])] == ["suspended", "completed"]
