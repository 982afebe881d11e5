"""Home, for a newcomer and for a busy project."""

import re

import pytest
from playwright.sync_api import expect

from harness.browser import audit, tolerate
from harness.people import Team
from harness.plotted import Lab
from harness.world import open_world

HOSTILE = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def service(tmp_path_factory, postgres, s3):
    with open_world(tmp_path_factory.mktemp("home"), postgres, s3) as world:
        yield world.service


def test_a_newcomer_sees_three_steps_and_gets_a_sample(browse, service):
    team = Team(service.client)
    page = browse(team.add("member"))
    expect(page.locator("#first-steps li")).to_have_count(3)
    expect(page.locator("#load")).to_contain_text("no cluster")
    audit(page, "home-new")
    page.get_by_role("button", name="Use a sample dataset").click()
    page.wait_for_url(re.compile("/datasets/file-"))
    page.goto("/")
    expect(page.locator("#first-steps .done")).to_contain_text("Add a dataset")

    seen = team.add("viewer").http.get("/").text
    assert "No jobs yet" in seen and not re.search("/jobs/new|data-sample|/playground", seen)


def test_a_job_list_stays_current_across_an_outage(browse, service):
    lab = Lab(service.client)
    run = lab.start(name=HOSTILE)
    run.log([(step, {"train_loss": 1 / step, "total_steps": 40}) for step in range(1, 11)])
    waiting = lab.submit(name="next in line")
    page = browse(lab.team.add("member"))
    progress = page.locator("#running progress")
    expect(page.locator("#running a")).to_have_text(HOSTILE)
    expect(progress).to_have_attribute("value", "10")
    expect(page.locator("#queue a")).to_have_text("next in line")
    expect(page.locator("#load")).to_contain_text("1 running")
    audit(page, "home")

    page.locator("#running a").focus()
    tolerate(page, "net::ERR_INTERNET_DISCONNECTED")
    page.context.set_offline(True)
    expect(page.get_by_role("status")).to_contain_text("Reconnecting")
    run.log([(11, {"train_loss": 0.1, "total_steps": 40})])
    lab.client.post(f"/v1/jobs/{waiting}/cancel")
    page.context.set_offline(False)
    expect(progress).to_have_attribute("value", "11")
    expect(page.locator("#recent a.clip")).to_have_text("next in line")
    expect(page.get_by_role("status")).to_be_empty()
    expect(page.locator("#running a")).to_be_focused()
