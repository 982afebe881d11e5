"""Passwords, one-time links, sessions and cookies."""

import base64
import hashlib
import hmac
import itertools
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import servers, tuneryd
from harness.client import Client
from harness.people import (
    PASSWORD,
    Person,
    Team,
    code,
    delete,
    key_of,
    new_email,
    new_user,
    post,
    refused,
    use_link,
    visitor,
    works,
)
from harness.waiting import until

SIGN_IN, REFRESH, ME = "/v1/auth/sign_in", "/v1/auth/refresh", "/v1/users/me"
ADDRESSES = (f"192.0.2.{number}" for number in itertools.count(1))


@pytest.fixture(scope="module")
def site(tmp_path_factory, postgres, s3):
    """Two API processes. The second, `secure`, is told that it stands behind HTTPS, and has brief tokens."""
    folder, proxy = tmp_path_factory.mktemp("site"), {"TUNERY_TRUSTED_PROXIES": "127.0.0.1/32"}
    site = tuneryd.Apart(tmp_path_factory.mktemp("plain"), postgres, s3, **proxy)
    settings = {"DATABASE_URL": site.database_url, "TUNERY_STORAGE_URL": folder.as_uri(), **proxy}
    settings |= {"TUNERY_PUBLIC_URL": "https://tunery.example", "TUNERY_ACCESS_TOKEN_SECONDS": "1"}
    second, client = tuneryd.api_process(folder, ["serve"], **settings, TUNERY_ADMIN_KEY=site.client.key)
    # Links carry the address of the process that started last.
    with second, site.api:
        site.url, site.secure = site.client.url, client.url
        yield site


@pytest.fixture
def ada(site):
    return Team(site.client).add("owner")


def attempt(url, email, password, address=None):
    with visitor(url, **{"x-forwarded-for": address or next(ADDRESSES)}) as stranger:
        return stranger.post(SIGN_IN, json={"email": email, "password": password})


def test_a_new_user_has_no_password_until_their_link_sets_one(site):
    email = new_email()
    link = site.admin("create-user", email.upper(), "--name", "Ada", "--instance-admin")
    assert code(attempt(site.url, email, ""), 401) == "invalid_credentials"
    preview = visitor(site.url).get(link).json()
    assert (preview["purpose"], preview["email"], preview["needs_password"]) == ("set_password", email, True)
    assert code(post(site.url, link), 400) == "missing_required_parameter"
    assert code(post(site.url, link, password="too short"), 400) == "invalid_value"

    with ThreadPoolExecutor(4) as threads:
        answers = list(threads.map(lambda _: post(site.url, link, password=PASSWORD), range(4)))
    assert sorted(answer.status_code for answer in answers) == [200, 404, 404, 404]
    ada = Person(site.url, attempt(site.url, f" {email.title()} ", PASSWORD))
    assert ada.get(ME)["name"] == "Ada" and ada.get("/v1/users")["data"]

    stored = servers.sql(
        site.database_url, "SELECT users::text FROM users UNION SELECT sessions::text FROM sessions"
    )
    assert "$argon2id$" in stored
    for secret in PASSWORD, link.partition("=")[2], ada.session["refresh_token"], ada.key:
        assert secret not in stored + site.api.output() + str(site.client.every("/v1/audit_events"))


def test_unknown_disabled_and_mistaken_get_one_answer(site, ada):
    gone = new_user(site.client)
    site.admin("disable-user", gone.email)
    tries = (ada.email, "not the password"), (new_email(), PASSWORD), (gone.email, PASSWORD), ("?", PASSWORD)
    answers = [attempt(site.url, *given) for given in tries]
    assert {(answer.status_code, answer.text) for answer in answers} == {(401, answers[0].text)}
    events = site.client.every("/v1/audit_events", target_id=ada.id)
    assert (events[0]["action"], events[0]["actor"]) == ("user.sign_in_failed", "stranger")
    assert "user.signed_in" in [event["action"] for event in events]


@pytest.mark.parametrize("exists", [True, False])
def test_guesses_are_counted_over_all_processes_even_when_they_come_at_once(site, ada, exists):
    email, address = ada.email if exists else new_email(), next(ADDRESSES)
    with ThreadPoolExecutor(7) as threads:
        answers = threads.map(lambda url: attempt(url, email, "wrong", address), [site.url, site.secure] * 7)
    assert sorted(answer.status_code for answer in answers) == [401] * 10 + [429] * 4
    held = attempt(site.url, email, PASSWORD, address)
    assert code(held, 429) == "too_many_attempts" and 0 < int(held.headers["retry-after"]) <= 901
    assert attempt(site.url, email, PASSWORD).status_code == (200 if exists else 401), "from elsewhere"
    servers.sql(site.database_url, "UPDATE password_guesses SET reset_at = now()")
    assert attempt(site.url, email, PASSWORD, address).status_code == (200 if exists else 401)


def test_an_account_is_held_after_guesses_from_many_places_until_a_reset(site, ada):
    assert {attempt(site.url, ada.email, "wrong").status_code for _ in range(30)} == {401}
    assert attempt(site.url, ada.email, PASSWORD).status_code == 429
    key, earlier, link = key_of(ada), *(site.admin("reset-password", ada.email) for _ in range(2))
    assert works(ada) and code(post(site.url, earlier, password=PASSWORD), 404) == "link_not_found"
    assert works(use_link(site.url, link, password="a new and long one"))
    assert not works(ada) and works(key)
    assert attempt(site.url, ada.email, PASSWORD).status_code == 401
    assert attempt(site.url, ada.email, "a new and long one").is_success


def test_a_network_is_held_after_guesses_at_many_accounts(site, ada):
    assert attempt(site.url, new_email(), "wrong", "2001:db8::1").status_code == 401
    servers.sql(
        site.database_url, "UPDATE password_guesses SET guesses = 99 WHERE account = '' AND address ~ ':'"
    )
    assert all(attempt(site.url, ada.email, PASSWORD, "2001:db8::2").is_success for _ in range(2))
    assert attempt(site.url, new_email(), "wrong", "2001:db8::3").status_code == 401
    assert attempt(site.url, ada.email, PASSWORD, "2001:db8::4").status_code == 429
    assert attempt(site.url, ada.email, PASSWORD, "2001:db8:1::4").is_success


def test_slips_that_are_put_right_do_not_hold_a_shared_address(site, ada):
    address = next(ADDRESSES)
    assert attempt(site.url, new_email(), "wrong", address).status_code == 401
    shared = f"account = '' AND address = '{address}/32'"
    servers.sql(site.database_url, f"UPDATE password_guesses SET guesses = 97 WHERE {shared}")
    tries = [attempt(site.url, ada.email, typed, address) for typed in ["slip", "slip", PASSWORD] * 2]
    assert [answer.status_code for answer in tries] == [401, 401, 200] * 2
    assert servers.sql(site.database_url, f"SELECT guesses FROM password_guesses WHERE {shared}") == "97"


def test_a_changed_password_ends_the_other_sessions_and_open_links(site, ada):
    other, link, route = ada.again(), site.admin("sign-in-link", ada.email), f"{ME}/password"
    change = {"current_password": PASSWORD, "new_password": "a new and long one"}
    assert refused(ada, 403, "POST", route, **change | {"current_password": "wrong"}) == "invalid_credentials"
    assert refused(key_of(ada), 403, "POST", route, **change) == "session_required"
    ada.post(route, **change)
    assert works(ada) and not works(other) and works(ada.again("a new and long one"))
    assert code(post(site.url, REFRESH, refresh_token=other.session["refresh_token"]), 401) == "session_ended"
    assert code(post(site.url, link), 404) == "link_not_found"


def test_only_a_first_password_is_set_without_one_and_only_just_after_signing_in(site, ada):
    route, change = f"{ME}/password", {"new_password": "a new and long one"}
    assert refused(ada, 400, "POST", route, **change) == "missing_required_parameter"
    bob = site.client.post("/v1/users", email=new_email())
    stale = use_link(site.url, site.client.post(f"/v1/users/{bob['id']}/sign_in_link")["link"])
    aging = f"UPDATE sessions SET created_at = now() - interval '16 minutes' WHERE user_id = '{bob['id']}'"
    servers.sql(site.database_url, aging)
    assert refused(stale, 403, "POST", route, **change) == "sign_in_again"
    fresh = use_link(site.url, site.client.post(f"/v1/users/{bob['id']}/sign_in_link")["link"])
    assert fresh.post(route, **change)["has_password"]
    assert fresh.again("a new and long one").id == bob["id"]
    assert refused(stale, 401, "GET", ME) == "session_ended"
    assert code(post(site.url, bob["link"], password=PASSWORD), 404) == "link_not_found"


def test_a_sign_in_link_works_once_and_sets_nothing(site, ada):
    link = site.client.post(f"/v1/users/{ada.id}/sign_in_link")["link"]
    assert code(post(site.url, link, password="a new and long one"), 400) == "invalid_value"
    assert use_link(site.url, link).id == ada.id and works(ada)
    assert code(post(site.url, link), 404) == "link_not_found"


def test_sessions_are_listed_and_ended_by_their_user_alone(site, ada):
    other, bob = ada.again(), new_user(site.client)
    listed = [(session["id"], session["method"], session["current"]) for session in ada.every("/v1/sessions")]
    assert listed == [(other.session["id"], "password", False), (ada.session["id"], "link", True)]
    route = f"/v1/sessions/{other.session['id']}"
    assert refused(bob, 404, "DELETE", route) == "session_not_found"
    assert refused(key_of(ada), 403, "DELETE", route) == "session_required"
    delete(ada, route)
    assert refused(other, 401, "GET", ME) == "session_ended"
    ada.post("/v1/auth/sign_out")
    assert refused(Client(site.secure, ada.key), 401, "GET", ME) == "session_ended"


def test_an_access_token_expires_and_is_renewed_until_the_session_ends(site, ada):
    brief = Person(site.url, attempt(site.secure, ada.email, PASSWORD))
    until(lambda: not works(brief))
    assert refused(brief, 401, "GET", ME) == "token_expired"
    token = brief.session["refresh_token"]
    assert refused(Client(site.url, token), 401, "GET", ME) == "invalid_api_key"
    renewed = Client(site.secure, post(site.url, REFRESH, refresh_token=token).json()["access_token"])
    assert works(renewed)
    servers.sql(site.database_url, f"UPDATE sessions SET expires_at = now() WHERE user_id = '{ada.id}'")
    assert not works(renewed) and code(post(site.url, REFRESH, refresh_token=token), 401) == "session_ended"


def test_a_token_needs_the_signing_key_and_more_than_the_database_holds(site, ada):
    def encoded(data):
        return base64.urlsafe_b64encode(data).rstrip(b"=").decode()

    def token(claims, key, algorithm="HS256"):
        text = ".".join(encoded(json.dumps(part).encode()) for part in ({"alg": algorithm}, claims))
        signature = encoded(hmac.digest(key.encode(), text.encode(), hashlib.sha256)) if key else ""
        return Client(site.url, f"{text}.{signature}")

    claims = json.loads(base64.urlsafe_b64decode(ada.key.split(".")[1] + "=="))
    key = servers.sql(site.database_url, "SELECT signing_key FROM instance")
    stored = servers.sql(site.database_url, f"SELECT sha256 FROM sessions WHERE user_id = '{ada.id}'")
    assert works(token(claims, key))
    for wrong in token(claims, "another"), token(claims, "", "none"), token(claims | {"proof": stored}, key):
        wrong.refusal(401, "GET", ME)


def test_a_cookie_changes_things_only_from_this_sites_own_pages(site, ada):
    browser, own, credentials = (
        visitor(site.url),
        {"origin": site.url},
        {"email": ada.email, "password": PASSWORD},
    )
    foreign = [
        {"origin": "https://example.org"},
        {"origin": "http://127.0.0.1:1"},
        {"origin": "null"},
        {"sec-fetch-site": "same-site", **own},
        {"sec-fetch-site": "cross-site"},
    ]
    for headers in foreign:
        assert code(browser.post(SIGN_IN, json=credentials, headers=headers), 403) == "cross_site_request"
    cookies = browser.post(SIGN_IN, json=credentials, headers=own).headers.get_list("set-cookie")
    assert len(cookies) == 2 and all(cookie.endswith("; HttpOnly; SameSite=Lax") for cookie in cookies)
    assert browser.get("/v1/files").is_success

    for headers in *foreign, {}:
        for route in "/v1/api_keys", "/v1/chat/completions", REFRESH, "/v1/auth/sign_out":
            assert code(browser.post(route, headers=headers), 403) == "cross_site_request"
    for headers in own, {"sec-fetch-site": "same-origin"}:
        assert browser.post("/v1/api_keys", json={"name": "mine"}, headers=headers).is_success
    assert browser.get(ME, headers={"authorization": "Bearer wrong"}).status_code == 401

    browser.cookies.delete("tunery_access")
    assert browser.post(REFRESH, headers=own).json()["access_token"] is None
    assert browser.post("/v1/auth/sign_out", headers=own).is_success and not browser.cookies


def test_behind_https_cookies_are_secure_and_bound_to_the_host(site, ada):
    cookies = attempt(site.secure, ada.email, PASSWORD).headers.get_list("set-cookie")
    assert all(cookie.startswith("__Host-") and cookie.endswith("; Secure") for cookie in cookies) and cookies
    assert visitor(site.secure, cookie=f"tunery_access={ada.key}").get(ME).status_code == 401
    browser = visitor(site.secure, cookie=f"other=1; __Host-tunery_access={ada.key}")
    assert browser.post(ME, json={"name": "A"}, headers={"origin": site.secure}).status_code == 403
    assert (
        browser.post(ME, json={"name": "A"}, headers={"origin": "https://tunery.example"}).json()["name"]
        == "A"
    )


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"TUNERY_PUBLIC_URL": "https://example.org/tunery"}, "without a path"),
        ({"TUNERY_OIDC_ISSUER": "http://example.org"}, "https://"),
        ({"TUNERY_OIDC_CLIENT_ID": "tunery"}, "--oidc-issuer"),
        ({"TUNERY_OIDC_ACCOUNTS": "everyone"}, "@example.org"),
    ],
)
def test_bad_settings_are_explained(settings, complaint):
    result = tuneryd.run("serve", **settings)
    assert result.returncode and complaint in result.stderr
