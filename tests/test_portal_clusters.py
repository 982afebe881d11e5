"""The portal's pages of clusters."""

import re

import pytest
from playwright.sync_api import expect

from harness import people, servers
from harness.browser import audit, tolerate
from harness.pretend_worker import PretendWorker, ending
from harness.studio import Studio
from harness.world import open_world


@pytest.fixture(scope="module")
def world(tmp_path_factory, postgres, s3):
    with open_world(tmp_path_factory.mktemp("world"), postgres, s3) as running:
        yield running


@pytest.fixture
def studio(world):
    return Studio(world)


def node(name, state="idle", free_gpus=8, reason=None):
    hardware = {"partitions": ["gpu"], "cpus": 96, "gpu_type": "a100", "gpus": 8}
    return {"name": name, "state": state, "free_gpus": free_gpus, "reason": reason, **hardware}


def report(studio, nodes):
    sizes = {"nodes": len(nodes), "gpus": 8 * len(nodes), "free_gpus": sum(one["free_gpus"] for one in nodes)}
    partition = {"name": "gpu", "is_default": True, "state": "up", "min_nodes_per_job": 1, **sizes}
    studio.worker.caller.post("/worker/v1/inventory", json={"nodes": nodes, "partitions": [partition]})


def fail_health_check(studio, name):
    broken = {
        "name": name,
        "reason": "GPU 1 has a row remap pending",
        "exclude_seconds": 3600,
        "drained": False,
    }
    studio.worker._report(studio.live_attempt, "ending", ending("node_failure", unhealthy_nodes=[broken]))


def test_nodes_are_shown_by_state_in_words_and_follow_the_workers_reports(browse, studio):
    few = [node("g10"), node("g2", "mixed", 3), node("g3", "drained", 0, "<b>NHC</b>: fan"), node("g4")]
    report(studio, few)
    fail_health_check(studio, "g4")
    page = browse(studio.viewer, "/clusters")
    expect(page.get_by_text("11 of 32 GPUs free")).to_be_visible()
    page.get_by_text("How to attach a cluster").click()
    expect(page.locator("pre", has_text="token_file")).to_contain_text(f'url = "{studio.url}"')
    audit(page, "clusters")

    page.get_by_role("link", name=studio.cluster).click()
    cards = page.locator("#node-cards li")
    states = [
        "g2 Partly used 3 of 8",
        "g3 Drained 0 of 8",
        "g4 Failed a health check 0 of 8",
        "g10 Free 8 of 8",
    ]
    expect(cards).to_contain_text(states)
    expect(page.locator("#reasons").get_by_role("row").last).to_have_text("<b>NHC</b>: fan g3")
    expect(page.locator("#unhealthy")).to_contain_text("GPU 1 has a row remap pending")
    expect(page.locator("#partitions")).to_contain_text("11 of 32")
    assert page.locator("main :is(form, button)").count() == 0
    audit(page, "cluster")

    kinds = [("allocated", 0)] * 5 + [("mixed", 4), ("idle", 8), ("off", 8)]
    many = [node(f"g{number}", *kinds[number // 7 % 8]) for number in range(940)]
    report(studio, many + [node(f"r{number}", "down", 0, "Rack 7 has no power") for number in range(60)])
    expect(page.locator("#map i")).to_have_count(1000)
    expect(page.locator("#reasons")).to_contain_text("r23 and 36 more")
    page.get_by_role("link", name="Down 60").click()
    page.get_by_role("link", name="Next nodes").click()
    expect(cards.locator("strong")).to_have_text([f"r{number}" for number in range(48, 60)])
    audit(page, "cluster-large")


def test_the_queue_counts_other_projects_jobs_and_does_not_name_them(studio, world):
    other = Studio(world)
    assert other.owner.http.get(f"/clusters/{studio.cluster}").status_code == 404
    shared = {"grant": [other.project], "shared_by": [studio.project, other.project]}
    world.admin.post(f"/v1/clusters/{studio.cluster}", json=shared)
    studio.worker.caller.post("/worker/v1/sync", json={"capabilities": {}})
    jobs = [
        holder.owner.post("/v1/jobs", command="true", name=name, compute={"cluster": studio.cluster})["id"]
        for holder, name in ((other, "their secret plan"), (studio, "<ours>"))
    ]
    attempts = [studio.worker.assigned(job) for job in jobs]
    world.admin.post(f"/v1/clusters/{studio.cluster}", json={"maintenance": "New drivers"})
    for attempt in attempts:
        studio.worker._report(attempt, "ending", ending(preflight={}))
    assert studio.owner.job(jobs[1])["queue_position"] == 2

    page = studio.viewer.http.get(f"/clusters/{studio.cluster}").text
    assert re.search(f'(?s)<tr id="{jobs[1]}">.*?&#60;ours&#62;.*?<td class="number">2</td>', page)
    assert "New drivers" in page
    assert [text for text in (jobs[0], "their secret plan", other.project_name) if text in page] == []


def test_an_admin_registers_shares_and_maintains_a_cluster(browse, studio, world):
    page = browse(
        people.new_user(world.service.client, instance_admin=True), f"/clusters?in_project={studio.project}"
    )
    tolerate(page, 409)
    name, dialog = world.name, page.get_by_role("dialog")

    def press(button, then=None, **fields):
        page.get_by_role("button", name=button).click()
        for label, text in fields.items():
            dialog.get_by_label(label).fill(text)
        if then:
            dialog.get_by_role("button", name=then).click()

    def take_token():
        token = dialog.locator("pre").inner_text()
        dialog.get_by_role("button", name="Done").click()
        return world.caller(token, **{"tunery-worker": "pretend.1"})

    press("Register a cluster", "Register", Name=studio.cluster)
    expect(dialog.get_by_label("Name")).to_have_accessible_error_message(re.compile("exists"))
    dialog.get_by_label("Name").fill(name)
    page.keyboard.press("Enter")
    first = take_token()
    expect(page.get_by_text("Waiting for its worker's first contact")).to_be_visible()
    assert first.token not in page.content()
    audit(page, "cluster-new")
    PretendWorker(first)

    page.get_by_role("button", name="Rotate the token").click()
    dialog.get_by_role("combobox").select_option("0")
    dialog.get_by_role("button", name="Rotate").click()
    studio.worker = PretendWorker(take_token())
    assert first.request("POST", "/worker/v1/inventory", json={}).status_code == 401

    press("Allow own code", "Allow own code")
    expect(page.get_by_role("button", name="Forbid own code")).to_be_visible()
    press("Grant to a project")
    dialog.get_by_role("combobox").select_option("default")
    dialog.get_by_role("checkbox", name=studio.project_name).check()
    dialog.get_by_role("button", name="Grant").click()
    expect(page.get_by_role("button", name="Revoke from default")).to_be_visible()
    press("Set the price", "Save", Price="2.5")
    expect(page.get_by_text("2.5 for a GPU-hour")).to_be_visible()

    world.admin.post(f"/v1/clusters/{studio.cluster}", json={"revoke": [studio.project]})
    report(studio, [node("g1")])
    fail_health_check(studio, "g1")
    press("Begin maintenance", "Begin", Reason="New drivers")
    expect(page.locator("#obstacle")).to_contain_text("New drivers")
    audit(page, "cluster-admin")
    press("Readmit g1")
    expect(page.locator("#node-cards")).to_contain_text("g1 Free")
    press("End maintenance")
    expect(page.get_by_role("button", name="Begin maintenance")).to_be_visible()
    press("Revoke from default", "Revoke")
    expect(page.get_by_role("button", name="Revoke from default")).to_have_count(0)

    silence = f"UPDATE clusters SET last_seen_at = now() - interval '1 hour' WHERE name = '{name}'"
    servers.sql(world.service.database_url, silence)
    press("Make it the default")
    expect(page.locator("#figures")).to_contain_text("1 h ago")
    press("Abandon its work", "Abandon its work")
    expect(page.get_by_role("status")).to_contain_text("Its attempts have ended.")
    page.goto("/clusters")
    cards = page.locator(".cluster-cards > *")
    expect(cards.filter(has_text=studio.cluster)).to_contain_text(f"Not granted to {studio.project_name}")
    expect(cards.filter(has_text=name)).not_to_contain_text("Not granted")
    cluster = world.admin.get(f"/v1/clusters/{name}")
    assert (cluster["status"], cluster["is_default"], cluster["projects"]) == (
        "offline",
        True,
        [studio.project_name],
    )
