"""What all pages share: signing in, the choice of project, errors, forms and live parts."""

import re
from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from harness import oidc, tuneryd, web
from harness.browser import audit, tolerate
from harness.lessons import LESSONS
from harness.people import PASSWORD, Team, new_email, new_user, visitor
from harness.waiting import until

AS_PAGE = {"Accept": "text/html"}
LINK = re.compile(r"http\S+token=\S+")


@pytest.fixture(scope="module")
def site(tmp_path_factory, postgres, s3):
    folder = tmp_path_factory.mktemp("frame")
    provider = oidc.Provider(folder)
    settings = {"TUNERY_OIDC_ISSUER": provider.issuer, "TUNERY_OIDC_ACCOUNTS": "anyone", **oidc.CLIENT}
    with tuneryd.apart(folder, postgres, s3, **settings) as site:
        site.provider = provider
        provider.start(site.client.url)
        yield site
        provider.stop()


@pytest.fixture
def team(site):
    return Team(site.client)


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def sign_in(page, email, password=PASSWORD):
    page.get_by_label("Email address").fill(email)
    page.get_by_label("Password").fill(password)
    page.keyboard.press("Enter")


def shows_project(page, team):
    expect(page.get_by_role("button", name="Project:")).to_contain_text(team.name)


def test_a_stranger_signs_in_and_lands_where_they_were_going(browse, team):
    ada = team.add("member")
    page = browse(ada, "/jobs?status=failed", signed_in=False)
    tolerate(page, 401)
    sign_in(page, ada.email, "not the password")
    expect(page.get_by_role("alert")).to_contain_text("password")
    expect(page.get_by_label("Email address")).to_have_value(ada.email)
    audit(page, "sign-in")
    sign_in(page, ada.email)
    page.wait_for_url("/jobs?status=failed")
    assert "tunery_access" not in page.evaluate("document.cookie")

    press(page, "Account")
    press(page, "Sign out")
    page.wait_for_url("/sign-in")
    page.goto("/")
    expect(page.get_by_role("heading")).to_have_text("Sign in")


@pytest.mark.parametrize(
    "elsewhere",
    ["//evil.invalid", "https://evil.invalid/", "/\\evil.invalid", "/.//evil.invalid", "javascript:1"],
)
def test_signing_in_never_leads_to_another_site(site, team, elsewhere):
    ada, address = team.add("member"), f"/sign-in?return_to={quote(elsewhere)}"
    with visitor(site.client.url) as browser:
        assert 'data-then="/"' in browser.get(address).text
        browser.post("/v1/auth/sign_in", json={"email": ada.email, "password": PASSWORD})
        assert browser.get(address).headers["location"] == "/"


def test_an_invitation_makes_an_account_once(browse, site, team):
    link = site.client.post(team.invitations, email=new_email(), role="viewer")["link"]
    page = browse(site.client, link, signed_in=False)
    tolerate(page, 400, 404)
    page.get_by_label("Your name").fill("Ada")
    page.get_by_label("New password").fill("short")
    press(page, "Join")
    expect(page.locator(".field:has([name=password]) .field-error")).to_contain_text("12")
    expect(page.get_by_label("Your name")).to_have_value("Ada")
    audit(page, "invitation")
    page.get_by_label("New password").fill(PASSWORD)
    press(page, "Join")
    shows_project(page, team)
    assert list(team.roles().values()) == ["viewer"]
    assert page.goto(link).status == 404
    expect(page.locator("main")).to_contain_text("Ask for a new one")
    audit(page, "error")


def test_someone_with_an_account_signs_in_to_accept(browse, site, team):
    ada = Team(site.client).add("member")
    page = browse(ada, site.client.post(team.invitations, email=ada.email)["link"], signed_in=False)
    page.get_by_role("link", name="Sign in to accept").click()
    sign_in(page, ada.email)
    press(page, "Join")
    shows_project(page, team)


def test_single_sign_on_ends_on_a_page(browse, site):
    site.provider.knows("grace", email=new_email(), email_verified=True)
    page = browse(site.client, "/sign-in", signed_in=False)
    # The provider's own pages ask for a web font and an icon.
    tolerate(page, 403, "ERR_NAME_NOT_RESOLVED", f"{site.provider.issuer}/favicon")
    page.get_by_role("link", name="single sign-on").click()
    page.locator("[name=login]").fill("grace")
    page.locator("[name=password]").fill("any")
    page.keyboard.press("Enter")
    press(page, "Continue")
    expect(page.locator("main")).to_contain_text("You are in no project yet")
    press(page, "Sign out")
    page.wait_for_url("/sign-in")


def test_an_expired_access_token_is_renewed_unseen(browse, tmp_path, postgres, s3):
    with tuneryd.apart(tmp_path, postgres, s3, TUNERY_ACCESS_TOKEN_SECONDS="3") as site:
        file = site.client.upload(LESSONS)
        ada = new_user(site.client, instance_admin=True)
        page = browse(ada, "/settings/account")
        tolerate(page, 401)

        def expire():
            until(lambda: ada.http.get("/v1/files").status_code == 401)
            page.context.add_cookies([{"name": "tunery_access", "value": ada.key, "url": ada.url}])

        expire()
        api = page.locator("script[src$='/page.js']").get_attribute("src").replace("page.js", "api.js")
        me = page.evaluate("async (api) => (await import(api)).call('GET', '/v1/users/me')", api)
        assert me["id"] == ada.id
        expire()
        with page.expect_download() as download:
            page.evaluate("(address) => location.assign(address)", f"/v1/files/{file.id}/content")
        assert download.value.path().stat().st_size == file.bytes
        expire()
        assert page.goto("/jobs").url == f"{ada.url}/jobs"
        page.goto("about:blank")


def test_the_project_follows_the_switch_the_tab_and_the_link(browse, site, team):
    ada, other, foreign = team.add("member"), Team(site.client), Team(site.client)
    other.add("viewer", ada)
    ours, theirs = (
        site.client.with_new_key("member", project_id=one.id).upload(LESSONS) for one in (team, foreign)
    )
    page = browse(ada, "/datasets")
    tolerate(page, 404)
    shows_project(page, team)
    page.get_by_role("button", name="Project:").click()
    expect(page.locator("#projects a")).to_have_text(sorted([team.name, other.name]))
    page.get_by_role("link", name=other.name).click()
    shows_project(page, other)
    page.wait_for_load_state()

    second = page.context.new_page()
    second.goto(f"/datasets/{ours.id}")
    shows_project(second, team)
    page.get_by_role("link", name="Jobs", exact=True).click()
    page.wait_for_url("/jobs")
    shows_project(page, other)
    for address in f"/datasets/{theirs.id}", f"/?in_project={foreign.id}":
        assert page.goto(address).status == 404 and foreign.name not in page.content()


def test_another_site_can_neither_change_nor_frame_anything(browse, site, team):
    ada = team.add("owner")
    attack = f"""<iframe src="{ada.url}/"></iframe>
        <form method="post" enctype="text/plain" action="{ada.url}/v1/api_keys">
        <input name='{{"name": "' value='"}}'>"""
    with web.Site() as other:
        other.pages["/"] = web.Page(attack.encode(), headers={"Content-Type": "text/html"})
        page = browse(ada, f"{other.url}/")
        tolerate(page, 403, 404, "frame-ancestors")
        assert any("frame-ancestors" in error for error in page.errors)
        with page.expect_response("**/v1/api_keys") as answer:
            page.evaluate("document.forms[0].submit()")
        assert answer.value.status == 403
    assert ada.every("/v1/api_keys") == []


def test_errors_are_pages_for_people_and_json_for_programs(site):
    for address, status in ("/nowhere", 404), ("/v1/files/<script>", 404), ("/v1/files?limit=<script>", 400):
        page = site.client.http.get(address, headers=AS_PAGE)
        assert page.status_code == status and "<h1>" in page.text and "<script>" not in page.text
        assert (
            "default-src 'none'" in page.headers["content-security-policy"] and page.headers["x-request-id"]
        )
        site.client.refusal(status, "GET", address)
    with visitor(site.client.url, Authorization="Bearer sk-wrong") as stranger:
        assert stranger.get("/").status_code == 401


def test_up_prints_a_link_until_an_admin_has_a_password(tmp_path):
    with tuneryd.standalone(tmp_path) as up, visitor(up.client.url) as browser:
        stale = LINK.search(up.api.output())[0]
        up.api.stop()
        up.api.start()
        assert browser.post(stale).status_code == 404
        signed_in = browser.post(LINK.search(up.api.output())[0]).json()
        assert signed_in["user"]["instance_admin"] and len(up.client.every("/v1/users")) == 1
        own_page = {"Origin": up.client.url}
        assert browser.post(
            "/v1/users/me/password", json={"new_password": PASSWORD}, headers=own_page
        ).is_success
        up.api.stop()
        up.api.start()
        assert not LINK.search(up.api.output())
