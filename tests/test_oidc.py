"""Signing in through a real OpenID Connect provider."""

import secrets
from contextlib import contextmanager

import httpx2
import pytest

from harness import oidc, tuneryd
from harness.people import PASSWORD, Team, code, new_email, new_user, post, visitor

START, ME = "/v1/auth/oidc/start", "/v1/users/me"


@pytest.fixture(scope="module")
def campus(tmp_path_factory, postgres, s3):
    folder = tmp_path_factory.mktemp("campus")
    provider = oidc.Provider(folder)
    settings = {
        "TUNERY_OIDC_ISSUER": provider.issuer,
        "TUNERY_OIDC_ACCOUNTS": "@campus.example",
        **oidc.CLIENT,
    }
    with tuneryd.apart(folder, postgres, s3, **settings) as campus:
        campus.provider, campus.url = provider, campus.client.url
        provider.start(campus.url)
        yield campus
        provider.stop()


@contextmanager
def other_process(campus, folder, **settings):
    """Behind the same public address."""
    shared = {"DATABASE_URL": campus.database_url, "TUNERY_STORAGE_URL": folder.as_uri()}
    shared |= {"TUNERY_PUBLIC_URL": campus.url, "TUNERY_OIDC_ISSUER": campus.provider.issuer}
    process, client = tuneryd.api_process(folder, ["serve"], **shared | settings)
    with process:
        yield client.url


def enrol(campus, email=None, **claims):
    subject = secrets.token_hex(8)
    email = email or new_email(domain="campus.example")
    campus.provider.knows(subject, **{"email": email, "email_verified": True} | claims)
    return subject


def sign_in(campus, subject, url=None, **params):
    """The browser, and the answer to its return."""
    browser = visitor(url or campus.url)
    back = campus.provider.visit(browser.get(START, params=params).headers["location"], subject)
    return browser, browser.get(back.removeprefix(campus.url))


def user_of(campus, subject, url=None):
    browser, answer = sign_in(campus, subject, url)
    assert answer.status_code == 303, answer.text
    return browser.get(ME).json()


def test_a_person_of_an_admitted_domain_gets_an_account_and_a_session(campus):
    subject = enrol(campus, "Ada@Campus.example", name="Ada Lovelace")
    browser, answer = sign_in(campus, subject, return_to="/docs?a=1")
    assert answer.headers["location"] == f"{campus.url}/docs?a=1"
    user = browser.get(ME).json()
    assert (user["email"], user["name"], user["email_verified"]) == (
        "ada@campus.example",
        "Ada Lovelace",
        True,
    )
    assert user["oidc_issuer"] == campus.provider.issuer and not user["has_password"]
    assert user["projects"] == [] and not user["instance_admin"]
    assert [session["method"] for session in browser.get("/v1/sessions").json()["data"]] == ["oidc"]
    assert set(browser.cookies) == {"tunery_access", "tunery_refresh"}
    assert browser.get("/v1/auth/methods").json() == {"password": True, "oidc": True}
    first_password = browser.post(
        f"{ME}/password", json={"new_password": PASSWORD}, headers={"Origin": campus.url}
    )
    assert code(first_password, 409) == "no_password"


def test_an_account_follows_its_subject_and_not_its_address(campus):
    first, second = new_email(domain="campus.example"), new_email()
    subject = enrol(campus, first)
    user = user_of(campus, subject)
    successor = enrol(campus, first)
    assert code(sign_in(campus, successor)[1], 409) == "email_taken"

    campus.provider.knows(subject, email=second, email_verified=True)
    moved = user_of(campus, subject)
    assert (moved["id"], moved["email"]) == (user["id"], second)
    assert user_of(campus, successor)["id"] != user["id"]

    campus.admin("disable-user", second)
    assert code(sign_in(campus, subject)[1], 403) == "user_disabled"


@pytest.mark.parametrize(
    ("claims", "refusal"),
    [
        ({"email_verified": False}, "email_not_verified"),
        ({"email_verified": None}, "email_not_verified"),
        ({"email": "eve@example.org"}, "not_invited"),
        ({"email": "eve@other-campus.example"}, "not_invited"),
    ],
)
def test_others_get_no_account(campus, claims, refusal):
    before = campus.client.every("/v1/users")
    browser, answer = sign_in(campus, enrol(campus, **claims))
    assert code(answer, 403) == refusal and browser.get(ME).status_code == 401
    assert campus.client.every("/v1/users") == before


def test_an_invitation_or_an_admins_entry_admits_a_verified_address(campus):
    team, invited = Team(campus.client), new_email()
    campus.client.post(team.invitations, email=invited, role="viewer")
    assert user_of(campus, enrol(campus, invited))["projects"] == [
        {"id": team.id, "name": team.name, "role": "viewer"}
    ]
    assert campus.client.every(team.invitations) == []

    entered = campus.client.post("/v1/users", email=new_email(), instance_admin=True)
    assert code(sign_in(campus, enrol(campus, entered["email"], email_verified=False))[1], 403)
    assert user_of(campus, enrol(campus, entered["email"]))["id"] == entered["id"]
    assert code(post(campus.url, entered["link"], password=PASSWORD), 404) == "link_not_found"


def test_an_account_with_a_password_is_joined_only_after_a_reset(campus):
    person = new_user(campus.client)
    subject = enrol(campus, person.email)
    assert code(sign_in(campus, subject)[1], 409) == "email_taken"
    campus.admin("reset-sign-in", person.email)
    assert user_of(campus, subject)["id"] == person.id
    person.refusal(401, "GET", ME)
    assert code(post(campus.url, "/v1/auth/sign_in", email=person.email, password=PASSWORD), 401)


def test_only_the_browser_that_began_a_sign_in_finishes_it_and_only_once(campus):
    browser, other, subject = visitor(campus.url), visitor(campus.url), enrol(campus)
    back = httpx2.URL(campus.provider.visit(browser.get(START).headers["location"], subject))
    assert code(other.get(back), 401) == "sign_in_failed"
    own_state = httpx2.URL(other.get(START).headers["location"]).params["state"]
    assert code(other.get(back), 401) == "sign_in_failed"
    assert "did not accept the code" in other.get(back.copy_set_param("state", own_state)).text, "PKCE"
    assert "another provider" in browser.get(back.copy_set_param("iss", "https://example.org")).text

    back = campus.provider.visit(browser.get(START).headers["location"], subject)
    flow = browser.cookies["tunery_oidc"]
    assert browser.get(back).status_code == 303
    assert code(visitor(campus.url, cookie=f"tunery_oidc={flow}").get(back), 401) == "sign_in_failed"
    assert code(visitor(campus.url, authorization=f"Bearer {flow}").get(ME), 401) == "invalid_token"


def test_an_id_token_with_another_nonce_is_refused(campus):
    browser = visitor(campus.url)
    there = httpx2.URL(browser.get(START).headers["location"]).copy_set_param("nonce", "another")
    answer = browser.get(campus.provider.visit(str(there), enrol(campus)))
    assert answer.status_code == 401 and "made for another sign-in" in answer.text


def test_declining_at_the_provider_is_reported(campus):
    assert "access_denied" in sign_in(campus, None)[1].text


@pytest.mark.parametrize(
    "address", ["https://example.org/", "//example.org", "/\\example.org", "javascript:1"]
)
def test_the_way_back_stays_on_this_site(campus, address):
    assert code(visitor(campus.url).get(START, params={"return_to": address}), 400) == "invalid_value"


def test_the_provider_may_be_away_and_come_back_with_a_new_key(campus):
    subject, browser = enrol(campus), visitor(campus.url)
    user = user_of(campus, subject)
    back = campus.provider.visit(browser.get(START).headers["location"], subject)
    campus.provider.stop()
    try:
        assert code(browser.get(back), 502) == "provider_failed"
    finally:
        campus.provider.start(campus.url)
    assert user_of(campus, subject)["id"] == user["id"]


def test_a_public_client_that_admits_anyone_and_takes_no_passwords(campus, tmp_path):
    settings = {"TUNERY_OIDC_CLIENT_ID": "public", "TUNERY_OIDC_ACCOUNTS": "anyone"}
    settings |= {"TUNERY_PASSWORDS": "false", "TUNERY_OIDC_TRUST_EMAIL": "true"}
    person, unused = new_user(campus.client), campus.client.post("/v1/users", email=new_email())["link"]
    with other_process(campus, tmp_path, **settings) as url:
        assert user_of(campus, enrol(campus, new_email(), email_verified=None), url)["email_verified"]
        assert code(sign_in(campus, enrol(campus, email_verified=False), url)[1], 403) == "email_not_verified"
        assert code(post(url, "/v1/auth/sign_in", email=person.email, password=PASSWORD), 403)
        assert (
            code(post(url, unused.removeprefix(campus.url), password=PASSWORD), 403) == "passwords_disabled"
        )


def test_by_default_only_the_invited_get_in_and_any_process_can_finish(campus, tmp_path):
    known, browser = enrol(campus), visitor(campus.url)
    user_of(campus, known)
    with other_process(campus, tmp_path, **oidc.CLIENT) as url:
        assert code(sign_in(campus, enrol(campus), url)[1], 403) == "not_invited"
        back = campus.provider.visit(browser.get(START).headers["location"], known)
        assert browser.get(back.replace(campus.url, url)).status_code == 303
    assert browser.get(ME).is_success


def test_a_misspelt_issuer_is_named(campus, tmp_path):
    with other_process(
        campus, tmp_path, TUNERY_OIDC_ISSUER=f"{campus.provider.issuer}/", **oidc.CLIENT
    ) as url:
        answer = visitor(url).get(START)
    assert answer.status_code == 502 and f"calls itself {campus.provider.issuer}," in answer.text
