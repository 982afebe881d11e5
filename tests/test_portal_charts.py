"""The list of jobs, their comparison, and the charts."""

import math
import random
import re
import time

import pytest
from playwright.sync_api import expect

from harness.browser import audit, tolerate
from harness.plotted import Lab, point_at_peak

HOSTILE = '<img src=x onerror="alert(1)"> & #1'
LOSS = "[data-metric=train_loss]"
SPIKE = 1234


@pytest.fixture(scope="module")
def lab(up):
    return Lab(up.client)


def training(steps, rate=2e-4):
    rng = random.Random(rate)
    for step in steps:
        loss = 0.4 + 2 * math.exp(-step * rate * 10)
        values = {"train_loss": 6.5 if step == SPIKE else loss * rng.uniform(0.85, 1.15), "total_steps": 3000}
        values |= {
            "learning_rate": rate * min(step / 100, 1 - step / 3000),
            "grad_norm": rng.lognormvariate(0, 0.3),
        }
        yield step, values | ({"full_valid_loss": loss + 0.2} if step % 250 == 0 else {})


def listed(client, query=""):
    response = client.http.get(f"/jobs?{query}")
    assert response.status_code == 200, response.text
    return re.findall(r'<tr id="(.+?)"', response.text)


def test_jobs_are_filtered_by_status_experiment_owner_and_cluster(up):
    lab = Lab(up.client)
    ada, (elsewhere, _) = lab.team.add("member"), lab.add_cluster()
    plain, hers = lab.submit(), lab.submit(ada, experiment=HOSTILE, name=HOSTILE)
    away = lab.submit(compute={"cluster": elsewhere}, experiment="pets")
    lab.client.post(f"/v1/jobs/{plain}/cancel")
    lab.client.wait(plain, "cancelled")

    assert listed(ada, "status=&experiment=&owner=&cluster=") == [away, hers, plain]
    assert listed(ada, "status=cancelled") == [plain]
    assert listed(ada, "experiment=pets") == listed(ada, f"cluster={elsewhere}") == [away]
    assert listed(ada, "owner=me") == listed(lab.client, f"owner={ada.id}&cluster={lab.cluster}") == [hers]
    assert listed(ada, "cluster=none") == listed(ada, "owner=me&experiment=pets") == []
    assert [job["id"] for job in lab.client.every("/v1/jobs", cluster=elsewhere)] == [away]
    assert ada.http.get("/jobs?status=asleep").status_code == 400

    page = ada.http.get("/jobs").text
    assert {"pets", "me", ada.id, lab.cluster, elsewhere} <= set(re.findall(r'<option value="(.*?)"', page))
    assert "<img src=x" not in page + ada.http.get(f"/jobs/compare?id={hers}&id={away}&id={HOSTILE}").text
    assert "/jobs/new" in page and "/jobs/new" not in lab.client.with_new_key("viewer").http.get("/jobs").text
    outsider = up.client.in_new_project().http.get(f"/jobs/compare?id={hers}&id={away}").text
    assert "has no job" in outsider and "pets" not in outsider


def test_the_list_is_live_and_ticks_last_through_pages_and_filters(up, browse):
    lab = Lab(up.client)
    page = browse(lab.client, "/jobs")
    expect(page.get_by_text("No jobs yet")).to_be_visible()
    slow = lab.start(name="slow", experiment="a&b", env={"RATE": "1e-4", "SIZE": "7"})
    slow.log(training(range(1, 2001), 1e-4))
    slow.end()
    for _ in range(24):
        lab.client.post(f"/v1/jobs/{lab.submit(experiment='a&b')}/cancel")
    fast = lab.start(name="fast", experiment="a&b", env={"RATE": "3e-4", "SIZE": "7"})
    fast.log(training(range(1, 1501), 3e-4))
    expect(page.get_by_label("Progress of fast")).to_have_attribute("value", "1500")
    page.get_by_label("Compare fast").check()
    expect(page.get_by_role("button", name="Compare")).to_be_disabled()
    audit(page, "jobs")

    page.get_by_label("Status").select_option("failed")
    expect(page.get_by_text("No job matches these filters")).to_be_visible()
    page.get_by_label("Status").select_option("")
    page.get_by_label("Experiment").fill("a&b")
    page.keyboard.press("Enter")
    expect(page.locator("[rel=next]")).to_have_attribute("href", re.compile("experiment=a%26b&after="))
    expect(page.get_by_label("Compare fast")).to_be_checked()
    page.get_by_role("link", name="Next page").click()
    expect(page.get_by_text("1 ticked")).to_be_visible()
    page.get_by_label("Compare slow").check()
    page.get_by_role("button", name="Compare").click()

    expect(page.locator("#different tr")).to_have_text(
        ["Settings that differ", re.compile(r"env.RATE\s+3e-4\s*1e-4")]
    )
    expect(page.locator("#same")).to_contain_text("env.SIZE")
    expect(page.locator(LOSS).get_by_role("button", name=re.compile("fast|slow"))).to_have_count(4)
    page.locator(LOSS).get_by_role("button", name="slow, validation").click()
    expect(page.locator(f"{LOSS} [data-points]")).to_have_count(3)
    page.locator(f"{LOSS} .chart-plot").hover()
    audit(page, "compare")


@pytest.fixture
def chart_page(lab, browse):
    """`show(code)` runs code that has `Chart`, `Curves` and an empty `box`."""
    page = browse(lab.client, "/jobs/compare")
    folder = page.locator("link[href$='charts.css']").get_attribute("href").removesuffix("charts.css")
    page.show = lambda code: page.evaluate(f"""async () => {{
        const {{ Chart }} = await import("{folder}chart.js");
        const {{ Curves }} = await import("{folder}curves.js");
        const box = document.querySelector("main").appendChild(document.createElement("div"));
        {code} }}""")
    return page


def test_curves_zoom_to_a_finer_grain_and_follow_a_job_through_an_outage_and_a_rewind(lab, chart_page):
    page, run = chart_page, lab.start()
    page.show(f"window.curves = new Curves(box, [{{ id: '{run.id}', name: 'run' }}]);")
    expect(page.get_by_text("No metrics yet")).to_be_visible()
    run.log(training(range(1, 2001)))
    gpus = [
        {"index": index, "utilization_percent": 90 + index, "memory_bytes": 6e10 + index * 1e9}
        for index in range(4)
    ]
    for node in 0, 1:
        run.sample(
            node, [{"time": time.time() - ago, "gpus": gpus[: 4 - node]} for ago in range(900, 0, -10)]
        )
    page.evaluate("curves.refresh()")
    line, tip = (page.locator(f"{LOSS} {part}").first for part in ("[data-points]", ".chart-tip"))
    expect(line).to_be_visible()
    coarse = int(line.get_attribute("data-points"))
    assert 400 < coarse <= 800

    x, y = point_at_peak(page.locator(LOSS))
    expect(tip).to_contain_text("Step 1,2346.5")
    expect(page.locator("[data-metric=grad_norm] .chart-tip")).to_contain_text("Step 1,234")
    page.mouse.move(x - 30, y)
    page.mouse.down()
    page.mouse.move(x + 30, y)
    page.mouse.up()
    expect(line).not_to_have_attribute("data-points", str(coarse))
    page.keyboard.press("Home")
    first = int(re.search(r"Step 1,(\d{3})", tip.inner_text())[1])
    page.keyboard.press("ArrowRight")
    expect(page.locator(f"{LOSS} [aria-live]")).to_contain_text(f"Step 1,{first + 1}: train_loss")
    page.get_by_label("Reset zoom: Gradient norm").click()
    expect(line).to_have_attribute("data-points", str(coarse))

    page.get_by_label("Node", exact=True).select_option("1")
    expect(page.locator("[data-metric='gpu/memory_bytes'] [data-points]")).to_have_count(3)

    audit(page, "curves")

    tolerate(page, "net::ERR_")
    page.context.set_offline(True)
    run.log([(2001, {"train_loss": "NaN"}), (2002, {"train_loss": 0.5})])
    page.evaluate("curves.refresh()")
    expect(page.get_by_text("could not be updated")).to_be_visible()
    page.context.set_offline(False)
    expect(line).to_have_attribute("data-points", str(coarse + 2))
    expect(page.get_by_text("train_loss is NaN at step 2,001.")).to_be_visible()
    expect(page.get_by_text("could not be updated")).to_be_hidden()

    run.preempt()
    run.log(training([11]))
    page.evaluate("curves.refresh()")
    expect(line).to_have_attribute("data-points", "11")
    expect(page.get_by_text("is NaN")).to_be_hidden()
    run.end()


def test_a_chart_draws_awkward_values_and_smooths_without_bias(chart_page):
    page = chart_page
    page.show("""box.className = "charts";
        const chart = (title, series, options) => new Chart(box, { title, ...options }).set(series);
        const line = (...y) => [{ name: "y", x: y.map((_, index) => index), y }];
        const days = [0, 1, 2, 3, 4, 5, 6].map((day) => 1767225600 + day * 86400);
        chart("Flat", line(5, 5, 5, 5));
        chart("Step", line(0, 1, 1));
        chart("Single", line(1e-7));
        chart("Wild", line(1, NaN, 0, Infinity, -1e308, 1e308, -Infinity));
        chart("Close", line(1.000001, 1.000002));
        chart("Powers", line(1e-6, 0, 1e-2, 10));
        chart("Empty", []);
        const bars = ["a", "b"].map((name) => ({ name, x: days, y: [3, 0, 4, 1, 5, 9, 2] }));
        chart("Bars", bars, { kind: "bars", xKind: "day" });""")

    def chart(title):
        return page.locator(".chart", has=page.locator(".chart-title", has_text=title))

    def heights(title, kind):
        return [float(y) for y in re.findall(r",([\d.]+)", chart(title).locator(kind).get_attribute("d"))]

    for title in "Flat", "Step":
        chart(title).get_by_label("Smoothing").fill("0.5")
    assert heights("Flat", ".chart-trend") == heights("Flat", ".chart-faint")
    (zero, one, _), trend = heights("Step", ".chart-faint"), heights("Step", ".chart-trend")
    assert [(zero - y) / (zero - one) for y in trend] == pytest.approx([0, 2 / 3, 6 / 7], abs=0.01)

    expect(chart("Single").locator("circle")).to_be_visible()
    expect(chart("Wild").locator(".chart-fault")).to_have_count(3)
    expect(chart("Close")).to_contain_text("1.0000012")
    expect(chart("Empty")).to_contain_text("Nothing yet.")
    expect(chart("Bars").locator("rect")).to_have_count(12)
    page.get_by_label("Log scale: Powers").click()
    expect(chart("Powers")).to_contain_text("leaves out zero")
    expect(chart("Powers").locator("text", has_text="1e-6")).to_be_visible()
    audit(page, "charts")
