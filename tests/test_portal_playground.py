"""The playground in Chromium, through the real gateway to a stand-in replica."""

import base64
import json
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

from harness.browser import audit, tolerate
from harness.client import jsonl
from harness.commands import archive
from harness.lessons import TINY
from harness.pretend_worker import ending
from harness.stand_in_replica import StandInReplica, png
from harness.studio import Studio
from harness.waiting import until
from harness.world import PAINTER, open_world

MARKUP = "<img src=x onerror=alert(1)> **hi**"


@pytest.fixture(scope="module")
def world(tmp_path_factory, postgres, s3):
    with open_world(tmp_path_factory.mktemp("world"), postgres, s3, TUNERY_COLD_START_SECONDS="2") as running:
        yield running


@pytest.fixture
def studio(world):
    return Studio(world)


@pytest.fixture
def replica():
    with StandInReplica() as running:
        yield running


def address(model, **more):
    return f"/playground?{urlencode({'model': model, **more})}"


@pytest.fixture
def play(browse, studio):
    def visit(model):
        page = browse(studio.person(), address(model))
        # On a busy machine even a stand-in can outlast the two seconds.
        tolerate(page, 503)
        return page

    return visit


def send(page, text, field="Message"):
    page.get_by_label(field, exact=True).fill(text)
    page.get_by_role("button", name="Send").click()


def answer(page, side="Tuned"):
    return page.get_by_role("region", name=f"{side} model").locator(".answer").last


def reaches(page, state, *sides):
    for side in sides or ("Base", "Tuned"):
        expect(answer(page, side)).to_have_attribute("data-state", state)


def test_base_and_tuned_stream_side_by_side_and_each_keeps_its_own_conversation(play, studio, replica):
    page = play(studio.serve(studio.model, replica))
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Temperature").fill("0.5")
    page.get_by_label("Most tokens").fill("40")
    send(page, MARKUP)
    reaches(page, "done")
    expect(answer(page).locator(".text")).to_have_text(f"tuned heard {MARKUP}")
    expect(answer(page, "Base").locator(".text")).to_have_text(f"base heard {MARKUP}")
    expect(answer(page)).to_contain_text("2 tokens")
    assert page.locator("main img").count() == 0

    replica.gate.clear()
    page.keyboard.type("And then?\n")
    reaches(page, "streaming")
    expect(answer(page).locator(".text")).to_have_text("tuned")
    audit(page, "playground-chat")
    page.get_by_role("button", name="Stop").click()
    reaches(page, "stopped")
    replica.gate.set()

    page.get_by_label("Compare with the base model").uncheck()
    send(page, "Go on")
    reaches(page, "done", "Tuned")
    *_, last = replica.asked
    assert (len(replica.asked), last["model"], last["temperature"], last["max_tokens"]) == (
        5,
        studio.model,
        0.5,
        40,
    )
    said = ["Be brief.", MARKUP, f"tuned heard {MARKUP}", "And then?", "tuned", "Go on"]
    assert [message["content"] for message in last["messages"]] == said
    [deployment] = studio.owner.every("/v1/deployments")
    assert {asked["model"] for asked in replica.asked} == {
        studio.model,
        f"{TINY}@{deployment['model_revision']}",
    }

    page.get_by_role("button", name="Clear").click()
    send(page, "Anew")
    expect(answer(page)).to_contain_text("tuned heard Anew")
    assert [message["content"] for message in replica.asked[-1]["messages"]] == ["Be brief.", "Anew"]


def test_a_cold_start_is_waited_out_and_a_failure_can_be_tried_again(play, studio, replica):
    page = play(studio.model)
    tolerate(page, 502)
    page.get_by_label("Compare with the base model").uncheck()
    with page.expect_response(lambda response: response.status == 503):
        send(page, "Hello")
    deployment = until(lambda: studio.owner.get("/v1/deployments")["first_id"])
    attempt = studio.worker.assigned(deployment)
    studio.worker._report(attempt, "progress", {"phase": "submitted", "script": "true"})
    waits = {"phase": "pending", "detail": "Slurm waits for a free node.", "blocked": False}
    studio.worker._report(attempt, "progress", waits)
    expect(answer(page)).to_contain_text("Starting a replica, which can take a few minutes. Slurm waits")

    def has_failed():
        """A failure between two requests is told to nobody, and the next one starts another replica."""
        for attempt in studio.worker.live_attempts(deployment):
            studio.worker._report(attempt, "ending", ending("error", message="The parrot is resting."))
        return answer(page).get_attribute("data-state") == "failed"

    until(has_failed)
    expect(answer(page)).to_contain_text("The parrot is resting.")
    audit(page, "playground-failed")

    replica.dies = True
    page.get_by_role("button", name="Try again").click()
    replica.take_over(studio.worker, deployment)
    expect(answer(page)).to_contain_text("stopped in the middle of its answer")

    replica.dies = False
    page.get_by_role("button", name="Try again").click()
    expect(answer(page)).to_contain_text("tuned heard Hello")
    assert page.locator(".turn").count() == 1
    assert replica.asked[-1]["messages"] == [{"role": "user", "content": "Hello"}]


def test_a_refused_setting_is_marked_and_a_refused_text_is_handed_back(play, studio, replica):
    page = play(studio.serve(studio.model, replica))
    tolerate(page, 400)
    replica.refusal = {"message": "Ask for <b>fewer</b>.", "param": "max_tokens"}
    send(page, "Hello")
    reaches(page, "failed")
    expect(page.get_by_label("Most tokens")).to_have_accessible_error_message("Ask for <b>fewer</b>.")
    expect(page.get_by_label("Message")).to_have_value("")

    replica.refusal = {"message": "It is too long.", "param": "messages"}
    send(page, "A long story")
    for side in "Base", "Tuned":
        expect(answer(page, side)).to_contain_text("It is too long.")
    expect(page.get_by_label("Message")).to_have_value("A long story")
    expect(page.get_by_label("Most tokens")).not_to_have_attribute("aria-invalid", "true")
    assert replica.asked[-1]["messages"] == [{"role": "user", "content": "A long story"}]


def test_a_model_without_a_chat_template_completes_text(play, studio, replica, world):
    texts = jsonl({"text": f"Text number {number}."} for number in range(20))
    page = play(studio.serve(studio.tune_on("pretraining", "texts.jsonl", texts), replica))
    send(page, "Once", "Prompt")
    expect(answer(page).locator(".text")).to_have_text("tuned heard Once")

    for name, tokenizer, mode in ("plain", {}, "completion"), ("chatty", {"chat_template": "…"}, "chat"):
        world.hub.publish(f"org/{name}", {"config.json": b"{}", "model.safetensors": b""})
        listing = world.hub.pages[f"/api/models/org/{name}/revision/main"]
        listing.body = json.dumps(
            json.loads(listing.body) | {"config": {"tokenizer_config": tokenizer}}
        ).encode()
        assert f'data-mode="{mode}"' in studio.owner.http.get(address(f"org/{name}")).text


def test_a_prompt_gives_each_side_a_picture_from_the_same_seed(play, studio, replica):
    pictures = archive({"0.png": png("red"), "0.txt": "A dot"})
    page = play(studio.serve(studio.tune_on("text_to_image", "dots.tar.gz", pictures, PAINTER), replica))
    send(page, "A dot", "Prompt")
    for side, colour in ("Base", "silver"), ("Tuned", "teal"):
        shown = answer(page, side).get_by_alt_text("A dot").get_attribute("src")
        assert base64.b64decode(shown.partition(",")[2]) == png(colour)
    one, other = replica.asked
    assert one["seed"] == other["seed"]
    audit(page, "playground-picture")


def test_a_text_or_a_picture_gets_its_label_and_scores(play, studio, replica):
    rows = "".join(f"Text {number},{'ab'[number % 2]}\n" for number in range(20))
    model = studio.tune_on("text_classification", "texts.csv", f"text,label\n{rows}".encode())
    page = play(studio.serve(model, replica))
    send(page, "Money back, please", "Text")
    expect(answer(page).get_by_role("row")).to_have_text(["<b>refund</b>97.5%", "delivery2.5%"])
    assert replica.asked == [{"model": model, "input": "Money back, please", "truncate": False}]

    studio.serve(TINY, replica, serves="classes")
    page.goto(address(TINY, mode="label_picture"))
    page.get_by_label("Picture").set_input_files(
        {"name": "dot.png", "mimeType": "image/png", "buffer": png("red")}
    )
    page.get_by_role("button", name="Send").click()
    expect(answer(page, "Base").locator(".verdict")).to_have_text("<b>refund</b>")
    assert replica.asked[-1]["input"] == f"data:image/png;base64,{base64.b64encode(png('red')).decode()}"
    audit(page, "playground-label")


def test_an_unknown_model_is_refused_beside_its_field_and_a_viewer_has_no_playground(browse, studio):
    page = browse(studio.owner, "/playground")
    tolerate(page, 404)
    expect(page.get_by_text("No tuned models yet")).to_be_visible()
    field = page.get_by_label("Model", exact=True)
    field.fill("ft:<nobody>")
    field.press("Enter")
    expect(field).to_have_accessible_description("No model ft:<nobody> in this project.")
    expect(field).to_have_value("ft:<nobody>")
    audit(page, "playground-unknown")
    assert studio.viewer.http.get(address(studio.model)).status_code == 403
