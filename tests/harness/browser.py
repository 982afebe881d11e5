"""Real Chromium. A page that logs an error fails its test."""

import os
import re
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

WIDTHS = {"wide": {"width": 1360, "height": 860}, "phone": {"width": 390, "height": 844}}
# It can find no host but this one.
FLAGS = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost"]
FINDINGS = """async () => (await axe.run({ resultTypes: ["violations"] })).violations
    .filter(({ impact }) => ["serious", "critical"].includes(impact))
    .flatMap(({ id, nodes }) =>
        nodes.map(({ html, failureSummary }) => `${id}: ${html}: ${failureSummary}`))"""
PAINTED = "new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))"
OVERFLOW = "document.documentElement.scrollWidth - document.documentElement.clientWidth"

expect.set_options(timeout=60_000)


@contextmanager
def open_chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)
        yield browser
        browser.close()


@pytest.fixture(scope="module")
def chromium():
    """Not for the session: Playwright holds an event loop, which other modules' `asyncio.run` would meet."""
    with open_chromium() as browser:
        yield browser


def open_page(chromium, client, signed_in=True):
    """With a Person's cookies, or with a Client's key."""
    context = chromium.new_context(base_url=client.url, viewport=WIDTHS["wide"], locale="en-US")
    context.set_default_timeout(60_000)
    if signed_in and hasattr(client, "session"):
        tokens = {f"tunery_{kind}": client.session[f"{kind}_token"] for kind in ("access", "refresh")}
        context.add_cookies(
            [{"name": name, "value": value, "url": client.url} for name, value in tokens.items()]
        )
    elif signed_in:
        context.set_extra_http_headers({"Authorization": f"Bearer {client.key}"})
    page = context.new_page()
    page.errors, page.tolerated = [], []
    page.on("pageerror", lambda error: page.errors.append(error.stack or error.message))
    page.on(
        "console",
        lambda said: said.type == "error" and page.errors.append(f"{said.text} {said.location['url']}"),
    )
    return page


@pytest.fixture
def browse(chromium):
    """`browse(client, path)` gives a page, in a browser profile of its own."""
    pages = []

    def visit(client, path="/", signed_in=True):
        pages.append(page := open_page(chromium, client, signed_in))
        page.goto(path)
        return page

    yield visit
    errors = [
        error
        for page in pages
        for error in page.errors
        if not any(re.search(p, error) for p in page.tolerated)
    ]
    for page in pages:
        page.context.close()
    assert not errors, errors


def tolerate(page, *causes):
    """Chromium logs each failed request. A cause is a status, or a pattern such as `net::ERR_`."""
    page.tolerated += [f"status of {cause}" if isinstance(cause, int) else cause for cause in causes]


def audit(page, name):
    """No serious finding of axe's, and no sideways scroll. TEST_SCREENSHOTS names a folder for pictures."""
    if not page.evaluate("'axe' in window"):
        page.evaluate((Path(os.environ["TEST_AXE"]) / "node_modules/axe-core/axe.min.js").read_text())
    for width, theme in ("phone", "light"), ("phone", "dark"), ("wide", "dark"), ("wide", "light"):
        page.set_viewport_size(WIDTHS[width])
        page.emulate_media(color_scheme=theme, reduced_motion="reduce")
        page.evaluate(PAINTED)
        if folder := os.environ.get("TEST_SCREENSHOTS"):
            page.screenshot(path=f"{folder}/{name}-{width}-{theme}.png", full_page=True)
        assert page.evaluate(OVERFLOW) <= 0, f"{name} is wider than the {width} window"
        if (width, theme) in [("phone", "dark"), ("wide", "light")]:
            assert page.evaluate(FINDINGS) == [], f"{name}, {width} and {theme}"
