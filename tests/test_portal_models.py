"""The portal's lists of models, a model's page, and deployments."""

import html
import re
from urllib.parse import quote

import pytest
from playwright.sync_api import expect

import tunery
from harness import servers
from harness.browser import audit, tolerate
from harness.lessons import TINY
from harness.pretend_worker import ending
from harness.scripted import adapter_files
from harness.stand_in_replica import StandInReplica
from harness.studio import Studio
from harness.waiting import until
from harness.world import open_world


@pytest.fixture(scope="module")
def world(tmp_path_factory, postgres, s3):
    with open_world(tmp_path_factory.mktemp("world"), postgres, s3) as running:
        yield running


@pytest.fixture
def studio(world):
    return Studio(world)


def address(model):
    return f"/models/{quote(model)}"


def confirm(page, verb):
    page.get_by_role("button", name=verb).click()
    page.get_by_role("dialog").get_by_role("button", name=verb).click()


def test_a_models_page_traces_it_back_to_its_base_and_offers_its_files(browse, studio):
    first = studio.owner.job(studio.finished_job)["fine_tuned_model"]
    [checkpoint] = studio.owner.every(f"/v1/jobs/{studio.finished_job}/checkpoints")
    second = studio.tune(first, training_file=studio.other_file, suffix="again")
    studio.owner.post(f"/v1/jobs/{studio.finished_job}", name="<i>first</i>")

    page = browse(studio.person(), "/models")
    audit(page, "models")
    page.get_by_role("link", name=second, exact=True).click()
    steps = page.locator(".lineage li")
    expect(steps).to_contain_text([TINY, "Trained by <i>first</i> on data.jsonl", "on more.jsonl"])
    further = page.get_by_role("link", name="Fine-tune further")
    expect(further).to_have_attribute("href", f"/jobs/new?model={quote(second, safe='')}")
    audit(page, "model")
    with page.expect_download() as saved:
        page.get_by_role("link", name="weights", exact=True).click()
    assert (
        saved.value.path().read_bytes()
        == studio.owner.http.get(f"/v1/jobs/{studio.finished_job}/artifacts/model/weights").content
    )

    steps.get_by_role("link", name=first).click()
    page.get_by_role("link", name="Step 1").click()
    expect(page.get_by_role("heading", level=1)).to_have_text(checkpoint["fine_tuned_model_checkpoint"])
    expect(steps.last).to_contain_text("checkpoint at step 1")

    page.goto(address(first))
    confirm(page, "Delete model")
    page.wait_for_url("**/models")
    page.goto(address(second))
    expect(steps).to_contain_text([f"Deleted{first}", second])
    page.get_by_role("link", name=TINY, exact=True).click()
    expect(page.get_by_role("row").nth(1)).to_contain_text(second)


def test_an_adapter_is_imported_given_an_alias_and_rolled_back(browse, studio, tmp_path):
    page = browse(studio.person(), "/models")
    tolerate(page, 400, 409)
    expect(page.get_by_text("No tuned models yet")).to_be_visible()
    contents = adapter_files("mine")
    files = [
        {"name": name, "mimeType": "text/plain", "buffer": content} for name, content in contents.items()
    ]
    page.get_by_role("button", name="Import an adapter").click()
    page.get_by_label("Suffix").fill("mine")
    for chosen in files[:1], files:
        page.get_by_label("Files").set_input_files(chosen)
        page.locator("#adapter:not([aria-busy])").get_by_role("button", name="Import").click()
        if chosen is not files:
            expect(page.get_by_label("Files")).to_have_accessible_error_message(
                re.compile("is not among them")
            )
    page.wait_for_url(re.compile("/models/ft.*mine"))
    imported = page.get_by_role("heading", level=1).inner_text()
    assert studio.owner.every("/v1/files") == []
    saved = tunery.Client(studio.url, studio.viewer.key).models.download(imported, tmp_path)
    assert {path.name: path.read_bytes() for path in saved} == contents

    studio.owner.post("/v1/model_aliases", name="bot:live", model=studio.model)
    field = page.get_by_role("combobox", name="Alias")
    field.fill("no colon")
    field.press("Enter")
    expect(field).to_have_accessible_error_message(re.compile("two words with a colon"))
    field.fill("bot:live")
    field.press("Enter")
    expect(page.locator("#aliases").get_by_role("link")).to_have_text("bot:live")
    confirm(page, "Delete model")
    expect(page.get_by_role("status")).to_contain_text("The alias bot:live points at")

    page.goto("/models?tab=aliases")
    confirm(page, "Roll back")
    expect(page.get_by_role("link", name=studio.model)).to_be_visible()
    audit(page, "aliases")
    confirm(page, "Delete")
    expect(page.get_by_text("No aliases yet")).to_be_visible()


def test_an_import_that_is_cancelled_leaves_nothing(browse, studio):
    page = browse(studio.person(), "/models")
    page.get_by_role("button", name="Import an adapter").click()
    contents = adapter_files("mine").items()
    page.get_by_label("Files").set_input_files(
        [{"name": n, "mimeType": "text/plain", "buffer": b} for n, b in contents]
    )
    uploads = []
    page.route("**/v1/files", lambda route: uploads.append(route) or len(uploads) > 1 or route.continue_())
    page.locator("#adapter").get_by_role("button", name="Import").click()
    until(lambda: page.evaluate("0") or len(uploads) == 2)
    with page.expect_response(lambda response: response.request.method == "DELETE"):
        page.get_by_role("button", name="Cancel").click()
    assert studio.owner.every("/v1/files") == studio.owner.every("/v1/models") == []


def test_a_deployment_is_pinned_and_its_replicas_are_followed(browse, studio):
    page = browse(studio.person(), address(studio.model))
    page.get_by_role("button", name="Set up its deployment").click()
    page.get_by_role("button", name="Change settings").click()
    page.get_by_label("Pinned replicas").fill("1")
    page.get_by_role("button", name="Save").click()
    state = page.locator("h1 + .badge")
    expect(state).to_have_text("Starting")

    deployment = page.url.rpartition("/")[2]
    studio.worker._report(
        studio.worker.start(deployment), "ending", ending("error", message="No <b>room</b>.")
    )
    expect(page.locator("#last-error")).to_contain_text("No <b>room</b>.")
    with StandInReplica() as replica:
        replica.take_over(studio.worker, deployment)
    expect(state).to_have_text("Ready")
    audit(page, "deployment")
    page.get_by_role("link", name=studio.cluster).click()
    page.get_by_role("link", name=f"Replica of {TINY}").click()
    page.wait_for_url(f"**/deployments/{deployment}")
    page.get_by_role("link", name="Deployments").click()
    expect(page.get_by_role("row", name=TINY)).to_contain_text("1 of 1, 1 pinned")
    audit(page, "deployments")


def test_pages_give_every_model_once_even_if_they_were_made_at_one_time(studio, world):
    servers.sql(
        world.service.database_url,
        f"""INSERT INTO models (id, project_id, cluster_id, base_model, lora)
            SELECT id || n, project_id, cluster_id,
                base_model || jsonb_build_object('name', 'org/base' || n % 2), lora
            FROM models, generate_series(1, 60) n WHERE id = '{studio.model}'""",
    )

    def listed(path):
        page = studio.viewer.http.get(path).text
        following = re.search(r'href="([^"]+)" rel="next"', page)
        return re.findall('<tr id="([^"]+)"', page) + (
            listed(html.unescape(following[1])) if following else []
        )

    copies = [f"{studio.model}{number}" for number in range(1, 61)]
    assert sorted(listed("/models")) == sorted([studio.model, *copies])
    assert sorted(listed("/models?base=org/base1")) == sorted(copies[::2])
    assert listed("/models?tab=bases") == ["org/base0", "org/base1", TINY]
    assert studio.viewer.http.get("/models?after=nonsense").status_code == 400


def test_a_viewer_has_no_controls_and_another_project_sees_nothing(studio, world):
    own = [address(studio.model), address(studio.alias), f"/deployments/{studio.deployment}"]
    lists = [f"/models?tab={tab}" for tab in ("tuned", "bases", "aliases", "deployments")]
    controls = re.compile("data-api|data-open|/playground|/jobs/new")
    outsider = Studio(world).owner
    for path in own + lists:
        page = studio.viewer.http.get(path)
        assert page.status_code == 200 and TINY in page.text and not controls.search(page.text), path
        assert controls.search(studio.owner.http.get(path).text.partition("<main")[2]), path
        foreign = outsider.http.get(path)
        assert foreign.status_code == 404 if path in own else TINY not in foreign.text, path
