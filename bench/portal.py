"""How fast the portal's pages render and open, and what they weigh. An argument scales the data."""

import html
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import httpx2
from playwright.sync_api import Browser, expect

import portal_seed
from harness import servers
from harness.browser import open_chromium, open_page
from harness.people import Person
from harness.plotted import Lab, point_at_peak
from harness.world import open_world

SCALE = float(sys.argv[1]) if len(sys.argv) > 1 else 1.0
JOBS, MILLION, ROUNDS, OPENINGS = int(100_000 * SCALE), int(1e6 * SCALE), max(5, int(200 * SCALE)), 5
TARGET_RENDER_MS, TARGET_OPEN_MS, TARGET_KB = 30, 1000, 150
LOSS = "[data-metric=train_loss]"
# Milliseconds from the start of the navigation until the frame after the one that has it.
SHOWN = """([selector, text]) => new Promise((done) => {
    const look = () => document.querySelector(selector)?.textContent.includes(text)
        ? requestAnimationFrame(() => done(performance.now())) : requestAnimationFrame(look);
    look();
})"""
LOADED = """() => performance.getEntries().filter(({ name, entryType }) =>
    entryType === "navigation" || name.includes("/static/")).map(({ decodedBodySize }) => decodedBodySize)"""
missed = []


def kind_of(address: str) -> str:
    """The same for pages that differ only in what they are about."""
    path, _, query = address.partition("?")
    path = re.sub(r"^(/(?:jobs|datasets|models|clusters|deployments))/(?!new$|compare$).+", r"\1/ID", path)
    path = re.sub(r"[^/]*[0-9a-f]{12}[^/]*", "ID", path)
    query = "&".join(pair for pair in query.split("&") if pair.startswith("tab="))
    return f"{path}?{query}" if query else path


def crawl(http: httpx2.Client, *starts: str) -> dict[str, str]:
    """One address of each kind of page that links lead to."""
    found: dict[str, str] = {}
    waiting = list(starts)
    for address in waiting:
        if kind_of(address) in found or re.match("/(v1|static|docs|samples|sign-in)", address):
            continue
        found[kind_of(address)] = address
        links = re.findall(r'<a [^>]*?href="([/?][^"#]*)', http.get(address).raise_for_status().text)
        waiting += [address.partition("?")[0] * (link[0] == "?") + html.unescape(link) for link in links]
    return dict(sorted(found.items()))


def filtered_lists(history: portal_seed.History, middle: str) -> dict[str, str]:
    owner, cluster = history.owners[0], history.clusters[0]
    queries = {
        "common status": "status=succeeded",
        "rare status": "status=paused",
        "common experiment": "experiment=sweep-7",
        "rare experiment": "experiment=rare",
        "common owner": f"owner={owner}",
        "rare owner": f"owner={history.rare_owner}",
        "common cluster": f"cluster={cluster}",
        "rare cluster": f"cluster={history.rare_cluster}",
        "common values, no match": f"status=succeeded&owner={owner}&cluster={history.clusters[1]}",
        "a page from the middle": f"after={middle}",
    }
    return {f"/jobs, {name}": f"/jobs?{query}" for name, query in queries.items()}


def render_times(http: httpx2.Client, address: str) -> list[float]:
    times = []
    for _ in range(ROUNDS):
        started = time.perf_counter()
        response = http.get(address)
        times.append((time.perf_counter() - started) * 1000)
        assert response.status_code == 200, address
    return times


def visit(chromium: Browser, person: Person, address: str) -> Any:
    """In a new profile, so with nothing cached."""
    page = open_page(chromium, person)
    page.goto(address, wait_until="commit")
    return page


def report_page(chromium: Browser, person: Person, http: httpx2.Client, name: str, address: str) -> None:
    times = render_times(http, address)
    median, p99 = statistics.median(times), statistics.quantiles(times, n=100, method="inclusive")[-1]
    page = visit(chromium, person, address)
    page.wait_for_load_state()
    document, *files = (size / 1000 for size in page.evaluate(LOADED))
    page.context.close()
    print(f"{name:<36}{median:>10.1f}{p99:>8.1f}{document:>9.0f}{sum(files):>11.0f}", flush=True)
    if median >= TARGET_RENDER_MS or document + sum(files) >= TARGET_KB:
        missed.append(name)


def report_opening(
    chromium: Browser, person: Person, name: str, address: str, awaited: list[str], spike: int | None = None
) -> None:
    times = []
    for _ in range(OPENINGS):
        page = visit(chromium, person, address)
        times.append(page.evaluate(SHOWN, awaited))
        if spike:
            point_at_peak(page.locator(LOSS))
            expect(page.locator(f"{LOSS} .chart-tip")).to_contain_text(
                f"Step {spike:,}{portal_seed.SPIKE_LOSS}"
            )
        assert not page.errors, page.errors
        page.context.close()
    median = statistics.median(times)
    print(f"{name}: open in {median:.0f} ms ({min(times):.0f} to {max(times):.0f})", flush=True)
    if median >= TARGET_OPEN_MS:
        missed.append(name)


with (
    tempfile.TemporaryDirectory() as scratch,
    servers.postgres() as postgres,
    servers.minio() as s3,
    open_world(Path(scratch), postgres, s3) as world,
):
    lab, database = Lab(world.service.client), world.service.database_url
    history = portal_seed.History(lab, database, JOBS)
    long_jobs = {}
    for steps, values in (MILLION, 1), (MILLION // 8, 8):
        long_jobs[steps, values], rate = portal_seed.with_metrics(lab, steps, values)
        print(f"{steps:,} steps of {values}: taken in at {rate:,.0f} points a second", flush=True)
    talker, last_line = portal_seed.with_log(lab, MILLION)
    live = lab.start(name="live")
    live.log([(step, {"train_loss": 1 / step, "total_steps": 900}) for step in range(1, 300)])
    for _ in range(10):
        lab.submit()
    servers.sql(database, "VACUUM ANALYZE")
    middle = servers.sql(database, f"SELECT id FROM jobs WHERE name = 'run-{JOBS // 2}'")

    person = lab.team.add("owner")
    headers = {"Authorization": f"Bearer {person.key}"}
    with (
        open_chromium() as chromium,
        httpx2.Client(base_url=person.url, headers=headers, trust_env=False) as http,
    ):
        longest = long_jobs[MILLION, 1]
        compared = "&".join(f"id={job}" for job in (history.job, live.id, *long_jobs.values()))
        pages = crawl(http, f"/jobs/{history.job}", f"/jobs/compare?{compared}", "/")
        pages |= {
            "/jobs/ID, a million steps": f"/jobs/{longest}",
            "/jobs/ID, a million lines": f"/jobs/{talker}?tab=logs",
        }
        print(f"\n{f'With {JOBS:,} jobs':<36}{'median ms':>10}{'p99 ms':>8}{'HTML kB':>9}{'static kB':>11}")
        for name, address in (pages | filtered_lists(history, middle)).items():
            report_page(chromium, person, http, name, address)
        print()
        for (steps, values), job in long_jobs.items():
            name, line = f"{steps:,} steps of {values}", [f"{LOSS} [data-points]", ""]
            report_opening(chromium, person, name, f"/jobs/{job}", line, portal_seed.spike_step(steps))
        log = ["[data-log]", last_line]
        report_opening(chromium, person, f"{MILLION:,} log lines", f"/jobs/{talker}?tab=logs", log)

assert not missed, (
    f"past {TARGET_RENDER_MS} ms to render, {TARGET_KB} kB or {TARGET_OPEN_MS} ms to open: {missed}"
)
