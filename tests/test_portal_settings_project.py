"""Settings: a project's secrets, webhooks, environments, limits, usage and audit log."""

import csv
import re
from datetime import UTC, datetime, timedelta

import pytest
import standardwebhooks
from playwright.sync_api import expect

from harness import servers, tuneryd
from harness.browser import audit, tolerate
from harness.forms import MARKUP, answer, dialog, fill, press, refused, revealed, says
from harness.people import Team, key_of, new_user
from harness.receiver import ENDPOINTS, Receiver, add_file
from harness.stage import Stage
from harness.web import Page
from harness.world import GATED, HUB_TOKEN, open_world


@pytest.fixture(scope="module")
def world(tmp_path_factory, postgres, s3):
    with open_world(tmp_path_factory.mktemp("settings"), postgres, s3) as world:
        yield world


@pytest.fixture
def team(world):
    return Team(world.service.client)


def follow(within, name):
    within.get_by_role("link", name=name, exact=True).click()


def test_a_secret_is_stored_replaced_and_deleted_and_never_shown(browse, world):
    stage = Stage(world)
    ada = stage.team.add("member")
    page = browse(ada, "/settings/secrets")
    tolerate(page, 400)
    expect(page.locator("#secrets")).to_contain_text("No secrets yet")
    press(page, "New secret")
    answer(page, "Save", name="HF_TOKEN", value="not for pages", hosts="https://data.example.org")
    refused(dialog(page), "hosts", "no scheme", kept="https://data.example.org")
    audit(page, "settings-new-secret")
    answer(page, "Save", hosts="a.example.org\n\n b.example.org:8443\n")
    says(page, "stored")
    assert [one["hosts"] for one in ada.every("/v1/secrets")] == [["a.example.org", "b.example.org:8443"]]
    expect(page.locator("#new-secret [name=value]")).to_have_value("")
    assert "not for pages" not in ada.http.get("/settings/secrets").text
    audit(page, "settings-secrets")

    press(page, "Replace")
    expect(dialog(page).get_by_label("Hosts")).to_have_value("a.example.org\nb.example.org:8443")
    answer(page, "Save", value=HUB_TOKEN, hosts="")
    expect(page.locator("#secrets")).to_contain_text("The hub and jobs")
    assert stage.fine_tune(model=GATED)
    press(page, "Delete")
    answer(page, "Delete")
    expect(page.locator("#secrets")).to_contain_text("No secrets yet")
    assert ada.every("/v1/secrets") == []


def test_without_a_sealing_key_the_pages_say_what_to_set(tmp_path, postgres, s3):
    with tuneryd.apart(tmp_path, postgres, s3) as site:
        for subject in "secrets", "webhooks":
            page = site.client.http.get(f"/settings/{subject}").text
            assert "TUNERY_SECRET_KEY" in page and "data-api" not in page


def test_a_webhook_is_made_tested_changed_and_deleted(browse, team):
    ada = team.add("member")
    page = browse(ada, "/settings/webhooks")
    tolerate(page, 400)
    expect(page.locator("#endpoints")).to_contain_text("No endpoints yet")
    with Receiver(lambda _: Page(MARKUP.encode(), status=500)) as server:
        press(page, "New endpoint")
        for box in dialog(page).get_by_role("checkbox").all():
            box.uncheck()
        answer(page, "Create", name=MARKUP, url=f"{server.url}/private-path")
        expect(dialog(page).locator(".field-error")).to_have_text(re.compile(r"name at least one\.$"))
        audit(page, "settings-new-webhook")
        dialog(page).get_by_label("File processed").check()
        answer(page, "Create")
        secret = revealed(page)
        expect(page.get_by_role("heading", level=1)).to_have_text(MARKUP)
        expect(page.locator("#deliveries")).to_contain_text("Nothing was sent yet")
        [endpoint] = ada.every(ENDPOINTS)
        assert endpoint["event_types"] == ["file.processed"]
        page.wait_for_load_state()

        press(page, "Send a test")
        answer(page, "Send")
        says(page, "The receiver answered 500")
        standardwebhooks.Webhook(secret).verify(server.requests[0].body, server.requests[0].headers)
        failed = page.locator("#deliveries details").last
        failed.locator("summary").press("Enter")
        expect(failed.locator("pre.text")).to_have_text(MARKUP)

        server.answer = lambda _: Page()
        add_file(ada, "<b>notes.txt")
        press(page, "Rotate")
        answer(page, "Rotate", keep_old_secret_active_for_24_hours=False)
        rotated = revealed(page)
        expect(page.locator("#deliveries .badge")).to_have_text(["Succeeded", "Failed"])
        audit(page, "settings-webhook")
        press(failed, "Redeliver")
        again = server.wait(3)[2]
        standardwebhooks.Webhook(rotated).verify(again.body, again.headers)
        assert " " not in again.headers["webhook-signature"]
        expect(page.locator("#deliveries .badge")).to_have_text(["Succeeded"] * 2)
    follow(page, "Failed")
    expect(page.locator("#deliveries")).to_contain_text("No failed deliveries")

    page.wait_for_load_state()
    press(page, "Edit")
    answer(page, "Save", name="chat", format="slack")
    expect(page.get_by_role("heading", level=1)).to_have_text("chat")
    press(page, "Turn off")
    expect(page.locator("main")).to_contain_text("This endpoint is off")
    changed = ada.get(f"{ENDPOINTS}/{endpoint['id']}")
    assert (changed["format"], changed["enabled"], changed["event_types"]) == (
        "slack",
        False,
        ["file.processed"],
    )
    press(page, "Turn on")
    expect(page.locator("#endpoint .badge")).to_have_text("On")
    follow(page, "Webhooks")
    expect(page.locator("#endpoints")).to_contain_text("Slack")
    assert "private-path" not in page.content()
    audit(page, "settings-webhooks")

    follow(page, "chat")
    page.wait_for_url(f"/settings/webhooks/{endpoint['id']}")
    press(page, "Delete")
    answer(page, "Delete")
    page.wait_for_url("/settings/webhooks")
    assert ada.every(ENDPOINTS) == []


def test_a_link_opens_in_the_project_that_holds_it_and_only_for_its_people(world, team):
    ada, outsider = Team(team.admin).add("member"), Team(team.admin).add("owner")
    team.add("member", ada)
    client = team.admin.with_new_key("member", project_id=team.id)
    endpoint = client.post(ENDPOINTS, name="ci", url=world.server.url, event_types=["file.failed"])
    environment = client.post("/v1/environments", name="vision", requirements="timm")
    for address in f"/settings/webhooks/{endpoint['id']}", f"/settings/environments/{environment['id']}":
        assert f'data-project="{team.id}"' in ada.http.get(address).text
        assert outsider.http.get(address).status_code == 404
    assert team.add("viewer").http.get(f"/settings/webhooks/{endpoint['id']}").status_code == 403


def test_an_environment_gets_versions_and_shows_why_its_build_failed(browse, world):
    stage = Stage(world)
    page = browse(stage.team.add("member"), "/settings/environments")
    tolerate(page, 400)
    expect(page.locator("#environments")).to_contain_text("No environments yet")
    follow(page, "New environment")
    page.wait_for_url("/settings/environments/new")
    fill(page, name="vision", extra_packages="left behind")
    page.get_by_label("Defined by").select_option("requirements")
    requirements = f"\ntimm>=1.0\n# </textarea>{MARKUP}\n"
    fill(page, requirements=requirements, python="2.7")
    press(page, "Create")
    refused(page, "python", "from 3.8 on", kept="2.7")
    audit(page, "settings-new-environment")
    fill(page, python="3.12")
    press(page, "Create")
    expect(page.locator("#builds")).to_contain_text("Not built yet")
    first = stage.client.get("/v1/environments/vision")
    assert (first["requirements"], first["python"], first.get("extra_packages")) == (
        requirements,
        "3.12",
        None,
    )

    build = stage.attempt(stage.command(environment="vision")).start()
    build.log("".join(f"Resolving package {number}\n" for number in range(100)) + f"No solution: {MARKUP}\n")
    build.end("error", message="The environment could not be built.")
    page.reload()
    log = page.locator(".build-log pre")
    expect(log).to_contain_text(f"No solution: {MARKUP}")
    assert log.evaluate("(log) => log.scrollTop > 0")
    audit(page, "settings-environment")

    follow(page, "New version")
    page.wait_for_url(re.compile("from="))
    expect(page.locator("[name=requirements]")).to_have_value(requirements)
    page.get_by_label("Defined by").select_option("extra_packages")
    fill(page, extra_packages="einops\ntimm\n")
    press(page, "Create")
    expect(page.get_by_role("heading", level=1)).to_have_text("vision@2")
    assert stage.client.get("/v1/environments/vision")["extra_packages"] == ["einops", "timm"]
    follow(page, "Environments")
    expect(page.locator("#environments .badge")).to_have_text(f"Failed on {stage.cluster}")
    audit(page, "settings-environments")
    follow(page, "vision@2")
    follow(page, "Version 1")
    page.wait_for_url(f"/settings/environments/{first['id']}")
    press(page, "Delete this version")
    answer(page, "Delete this version")
    page.wait_for_url("/settings/environments")
    assert [left["version"] for left in stage.client.every("/v1/environments")] == [2]


def test_an_admin_makes_a_project_limits_it_and_deletes_it(browse, world):
    admin, name = new_user(world.service.client, instance_admin=True), world.name
    page = browse(admin, "/settings/projects")
    tolerate(page, 400, 409)
    press(page, "New project")
    answer(page, "Create", name="default")
    refused(dialog(page), "name", "Choose another name", kept="default")
    answer(page, "Create", name=name)
    expect(page.locator("#members")).to_contain_text("No members yet")
    client = admin.with_new_key("member", project_id=name)
    client.upload(b"x" * 1000, purpose="user_data")

    def limits():
        project = admin.get(f"/v1/projects/{name}")
        return [
            project[field]
            for field in ("gpu_hours_per_month", "max_gpus", "max_stored_bytes", "max_priority")
        ]

    follow(page, "Quotas and storage")
    page.wait_for_url("/settings/limits")
    press(page, "Change the limits")
    fill(
        dialog(page),
        gpu_hours_per_month="1e13",
        max_gpus="8",
        max_stored_bytes="0.000001",
        max_priority="low",
    )
    answer(page, "Save")
    refused(dialog(page), "gpu_hours_per_month", "use a number", kept="1e13")
    audit(page, "settings-change-limits")
    answer(page, "Save", gpu_hours_per_month="12.5")
    expect(page.locator("[data-level=full]")).to_contain_text("1 kB of 1 kB")
    assert limits() == [12.5, 8, 1000, "low"]
    audit(page, "settings-limits")
    press(page, "Change the limits")
    answer(page, "Save", max_stored_bytes="")
    expect(page.locator("[data-level=full]")).to_have_count(0)
    assert limits() == [12.5, 8, None, "low"]

    press(page, "Delete the project")
    fill(dialog(page), confirm=name[:-1])
    expect(dialog(page).get_by_role("button", name="Delete for good")).to_be_disabled()
    answer(page, "Delete for good", confirm=name)
    page.wait_for_url(re.compile("/settings/projects"))
    admin.refusal(404, "GET", f"/v1/projects/{name}")
    audit(page, "settings-projects")
    follow(page, "Quotas and storage")
    page.wait_for_url("/settings/limits")
    expect(page.locator("main button.danger")).to_have_count(0)


def test_usage_is_charted_broken_down_and_downloaded(browse, world, team):
    ada, grace = team.add("viewer"), team.add("member")
    page = browse(ada, "/settings/usage")
    expect(page.locator("main")).to_contain_text("Nothing was used in these days")
    spent = f"""INSERT INTO usage
            (project_id, day, user_id, cluster_id, model, gpu_hours, trained_tokens, requests)
        SELECT '{team.id}', date '2024-01-01' + day, who, clusters.id, model,
            hours * (1 + day % 3), hours * 1e6, calls
        FROM clusters, generate_series(0, 20) day,
             (VALUES ('{ada.id}', 1, NULL, 0), ('{grace.id}', 3, $${MARKUP}$$, 100))
                 use (who, hours, model, calls)
        WHERE name = 'hpc'"""
    servers.sql(world.service.database_url, spent)

    fill(page, start_date="2024-02-01", end_date="2024-01-31", by="user")
    press(page, "Show")
    expect(page.locator(".field:has([name=start_date]) .field-error")).to_contain_text("up to")
    fill(page, start_date="2024-01-01")
    tolerate(page, "net::ERR_FAILED")
    page.route("**/v1/usage?*", lambda route: route.abort(), times=1)
    press(page, "Show")
    press(page, "Try again")
    expect(page.locator(".chart-title")).to_have_text(["GPU-hours", "Trained tokens", "Calls to models"])
    expect(page.locator(".figures dd").first).to_have_text("168")
    expect(page.locator("#breakdown tbody :is(th, th + td)")).to_have_text(
        [grace.email, "126.00", ada.email, "42.00"]
    )
    chart = page.locator(".chart").first
    expect(chart.locator(".chart-plot")).to_have_attribute("aria-label", re.compile("^Chart: GPU-hours, "))
    chart.locator(".chart-plot").press("Home")
    expect(chart.locator("[aria-live]")).to_contain_text(f"{grace.email} 3, {ada.email} 1")
    audit(page, "settings-usage")

    with page.expect_download() as download:
        follow(page, "Download CSV")
    rows = list(csv.DictReader(download.value.path().read_text().splitlines()))
    assert len(rows) == 42 and sum(float(row["gpu_hours"]) for row in rows) == 168
    fill(page, by="model")
    press(page, "Show")
    expect(page.locator("#breakdown tbody th")).to_have_text([MARKUP, "No model"])
    expect(chart.locator(".chart-legend button")).to_have_text([MARKUP, "No model"])
    follow(page, "Last month")
    expect(page.locator("main")).to_contain_text("Nothing was used in these days")

    query = {"by": "project", "start_date": "2024-01-01", "end_date": "2024-01-31"}
    assert (
        team.name in team.admin.http.get("/settings/usage", params=query).text.partition('id="breakdown"')[2]
    )
    assert team.name not in Team(team.admin).add("owner").http.get("/settings/usage", params=query).text


def test_the_audit_log_is_filtered_and_keeps_to_its_project(browse, team):
    owner, grace, other = team.add("owner"), team.add("member"), Team(team.admin)
    key = key_of(grace)
    for number in range(50):
        key.post("/v1/secrets", name=f"TOKEN_{number}", value="not for pages")
    named = owner.post("/v1/api_keys", name=MARKUP)["id"]
    page = browse(owner, "/settings/audit?everywhere=1")
    actions = page.locator("#events summary code")
    expect(actions).to_have_count(50)
    assert "not for pages" not in page.content()
    follow(page, "Next page")
    expect(actions.last).to_have_text("project.created")
    assert other.name not in page.content()

    page.goto("/settings/audit?action=api_key")
    expect(page.locator("#events summary bdi")).to_have_text([MARKUP, "test"])
    page.locator("#events summary").first.press("Enter")
    expect(page.locator("#events pre").first).to_contain_text('"role": "member"')
    audit(page, "settings-audit")
    follow(page, named)
    expect(actions).to_have_text(["api_key.created"])
    today = datetime.now(UTC).date()
    days = {"from": str(today - timedelta(1)), "to": str(today)}
    fill(page, target="", action="api_key", who=grace.email, **days)
    press(page, "Filter")
    expect(page.locator("#events .who")).to_have_text([grace.email])
    fill(page, to=str(today - timedelta(2)))
    press(page, "Filter")
    expect(page.locator("#events")).to_contain_text("No event matches")
    follow(page, "Clear the filters")
    expect(actions).to_have_count(50)

    def seen_by_admin(**query):
        return team.admin.http.get("/settings/audit", params={"target": named, **query}).text

    assert "No event matches" in seen_by_admin() and "api_key.created" in seen_by_admin(everywhere=1)
