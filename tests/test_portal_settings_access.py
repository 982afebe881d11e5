"""Settings: who may see what, members, keys, accounts and users."""

import re
import time

import pytest
from playwright.sync_api import expect

from harness import receiver, servers, tuneryd
from harness.browser import audit, tolerate
from harness.client import Client
from harness.forms import MARKUP, answer, dialog, fill, press, refused, revealed, says
from harness.people import PASSWORD, Team, key_of, new_email, new_user, use_link, works

# Each page, and the route that gives the same.
READS = {
    "members": "/v1/projects/{}/members",
    "keys": "/v1/api_keys",
    "secrets": "/v1/secrets",
    "webhooks": "/v1/webhook_endpoints",
    "environments": "/v1/environments",
    "limits": "/v1/projects/{}",
    "usage": "/v1/usage",
    "audit": "/v1/audit_events",
    "account": "/v1/sessions",
    "users": "/v1/users",
}


@pytest.fixture(scope="module")
def site(tmp_path_factory, postgres, s3):
    with tuneryd.apart(tmp_path_factory.mktemp("access"), postgres, s3, **receiver.SETTINGS) as site:
        yield site


@pytest.fixture
def team(site):
    return Team(site.client)


def row(page, thing_id):
    return page.locator(f"tr[id='{thing_id}']")


@pytest.mark.parametrize("role", ["viewer", "member", "owner"])
def test_a_page_is_offered_and_opens_just_when_the_api_gives_the_same(site, team, role):
    person = team.add(role)
    for reader in person, key_of(person, role=role), key_of(site.client, role=role, project_id=team.id):
        offered = reader.http.get("/settings").text
        for subject, route in READS.items():
            status = reader.http.get(route.format(team.id)).status_code
            assert reader.http.get(f"/settings/{subject}").status_code == status, subject
            assert (f'href="/settings/{subject}"' in offered) == (status == 200), subject
        for address in "/settings/projects", f"/settings/users/{person.id}":
            assert reader.http.get(address).status_code == 403 and address not in offered


def test_a_viewer_has_only_their_own_controls_and_sees_nothing_that_is_for_owners(browse, site, team):
    owner, viewer, invited = team.add("owner"), team.add("viewer"), new_email()
    owner.post(team.invitations, email=invited)
    hidden = [invited, key_of(owner).id]
    environment = owner.post("/v1/environments", name="vision", requirements="timm")["id"]
    page = browse(viewer, "/settings")
    audit(page, "settings-viewer")
    own = {"members": ["Leave"], "keys": ["New key", "Cancel", "Create"], "usage": ["Show"]}
    for subject in *own, "limits", "environments", f"environments/{environment}":
        page.goto(f"/settings/{subject}")
        expect(page.locator("main button:not([data-copy])")).to_have_text(own.get(subject, []))
        assert not any(text in page.content() for text in [*hidden, "/environments/new"]), subject
    assert viewer.http.get("/settings/environments/new").status_code == 403

    page.goto("/settings/keys")
    expect(page.locator("[name=role] option")).to_have_text([re.compile("^Viewer")])
    page.goto("/settings/members")
    press(page, "Leave")
    answer(page, "Leave")
    tolerate(page, 403)
    expect(page.locator("main")).to_contain_text("You are in no project yet")
    assert team.roles() == {owner.id: "owner"}


def test_an_owner_invites_adds_promotes_and_removes(browse, site, team):
    owner, grace, email = team.add("owner"), new_user(site.client, name=MARKUP), new_email()
    page = browse(owner, "/settings/members")
    tolerate(page, 400, 404)
    expect(row(page, owner.id).get_by_role("button")).to_have_count(0)

    press(page, "Invite")
    answer(page, "Create the link", email="nobody", role="viewer", expires_in="A day")
    refused(dialog(page), "email", "such as ada@example.org", kept="nobody")
    audit(page, "settings-invite")
    answer(page, "Create the link", email=email)
    link = revealed(page)
    [invitation] = owner.every(team.invitations)
    assert invitation["expires_at"] - time.time() == pytest.approx(86400, abs=600)
    expect(row(page, invitation["id"])).to_contain_text(email)
    invited = use_link(owner.url, link, password=PASSWORD)
    assert team.roles()[invited.id] == "viewer"

    withdrawn = owner.post(team.invitations, email=new_email())["id"]
    press(page, "Add a user")
    answer(page, "Add", user="nobody@example.org")
    refused(dialog(page), "user", "Invite them instead", kept="nobody@example.org")
    answer(page, "Add", user=grace.email)
    expect(row(page, grace.id).locator("bdi")).to_have_text(MARKUP)
    assert team.roles()[grace.id] == "member"
    audit(page, "settings-members")
    press(row(page, withdrawn), "Withdraw")
    says(page, "no longer works")
    assert owner.every(team.invitations) == []

    press(row(page, grace.id), "Change role")
    answer(page, "Save", role="owner")
    expect(row(page, owner.id).get_by_role("button", name="Leave")).to_be_visible()
    assert team.roles()[grace.id] == "owner"
    press(row(page, grace.id), "Remove")
    answer(page, "Go back")
    assert grace.id in team.roles()
    press(row(page, grace.id), "Remove")
    answer(page, "Remove")
    expect(row(page, grace.id)).to_have_count(0)
    assert grace.id not in team.roles()


def test_a_key_is_made_and_revoked_by_keyboard_and_shown_once(browse, team):
    ada = team.add("member")
    page = browse(ada, "/settings/keys")
    expect(page.locator("#keys")).to_contain_text("No keys yet")
    opener = page.get_by_role("button", name="New key")
    opener.press("Enter")
    for typed in MARKUP, "Viewer", "In 7":
        page.keyboard.type(typed)
        page.keyboard.press("Tab")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(dialog(page)).to_contain_text("Your new key")
    audit(page, "settings-new-key")
    key = Client(ada.url, revealed(page))
    [made] = ada.every("/v1/api_keys")
    assert works(key) and (made["name"], made["role"]) == (MARKUP, "viewer")
    assert made["expires_at"] - time.time() == pytest.approx(7 * 86400, abs=600)
    expect(row(page, made["id"]).locator("bdi")).to_have_text(MARKUP)
    expect(opener).to_be_focused()
    assert key.key not in page.content()

    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(dialog(page)).to_contain_text(MARKUP)
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    says(page, "revoked")
    assert not works(key)


def test_an_old_session_is_told_to_sign_in_again_and_keeps_what_it_typed(browse, site, team):
    owner, email = team.add("owner"), new_email()
    page = browse(owner, "/settings/keys")
    tolerate(page, 403)
    aging = f"UPDATE sessions SET created_at = now() - interval '16 minutes' WHERE user_id = '{owner.id}'"
    servers.sql(site.database_url, aging)
    press(page, "New key")
    answer(page, "Create", name="laptop")
    revealed(page)
    says(page, "The new key expires on")
    expect(page.locator("#new-key")).to_contain_text("cannot outlast your session")

    page.goto("/settings/members")
    press(page, "Invite")
    answer(page, "Create the link", email=email)
    with page.expect_popup() as opened:
        dialog(page).get_by_role("link", name="Sign in again").click()
    fill(opened.value, email=owner.email, password=PASSWORD)
    press(opened.value, "Sign in")
    opened.value.wait_for_url("/settings/members")
    answer(page, "Create the link")
    revealed(page)
    assert [invitation["email"] for invitation in site.client.every(team.invitations)] == [email]


def test_an_admin_limits_a_key_makes_an_admins_and_removes_a_last_owner(browse, site, team):
    owner, admin = team.add("owner"), new_user(site.client, instance_admin=True)
    key = key_of(owner)
    page = browse(admin, f"/settings/keys?in_project={team.id}")
    expect(page.locator("#keys tbody tr")).to_have_text([re.compile(owner.email)])
    press(row(page, key.id), "Limits")
    answer(page, "Save", requests_per_minute="1200")
    expect(row(page, key.id)).to_contain_text("1,200 requests a minute")
    assert owner.get(f"/v1/api_keys/{key.id}/limits")["requests_per_minute"] == 1200

    press(page, "New key")
    answer(page, "Create", name="operations", instance_admin=True)
    assert Client(admin.url, revealed(page)).get("/v1/users")["data"]
    expect(page.locator("#keys")).to_contain_text("Instance admin")
    audit(page, "settings-keys")
    press(page, "New key")
    expect(dialog(page).get_by_label("Role")).to_be_visible()

    page.goto("/settings/members")
    press(row(page, owner.id), "Remove")
    answer(page, "Remove")
    expect(page.locator("#members")).to_contain_text("No members yet")
    assert team.roles() == {} and not works(key)


def test_someone_sets_a_name_and_a_password_and_ends_a_session(browse, site, team):
    user = site.client.post("/v1/users", email=new_email())["id"]
    link = site.client.post(f"/v1/users/{user}/sign_in_link")["link"]
    ada = team.add("viewer", use_link(site.client.url, link))
    page = browse(ada, "/settings/account")
    tolerate(page, 400, 403)
    fill(page, name=MARKUP)
    press(page, "Save name")
    says(page, "Your name is changed")
    assert ada.get("/v1/users/me")["name"] == MARKUP
    expect(page.get_by_label("Name")).to_have_value(MARKUP)

    fill(page, new_password="short")
    press(page, "Set password")
    refused(page, "new_password", "12", kept="short")
    fill(page, new_password=PASSWORD)
    press(page, "Set password")
    says(page, "Your password is set")
    expect(page.get_by_label("New password")).to_have_value("")
    elsewhere = ada.again()
    page.reload()
    fill(page, current_password="not the password", new_password="staple of the second kind")
    press(page, "Change password")
    refused(page, "current_password", "not your password", kept="not the password")
    audit(page, "settings-account")

    press(page, "End")
    says(page, "That session has ended")
    assert works(ada) and not works(elsewhere)
    fill(page, current_password=PASSWORD)
    press(page, "Change password")
    says(page, "Your password is set")
    assert works(ada.again("staple of the second kind"))


def test_an_admin_makes_a_user_and_governs_their_access(browse, site, team):
    admin, email = new_user(site.client, instance_admin=True), new_email()
    page = browse(admin, "/settings/users")
    tolerate(page, 409)
    audit(page, "settings-users")
    press(page, "New user")
    answer(page, "Create", email=admin.email, name=MARKUP)
    refused(dialog(page), "email", "Another user has this address", kept=admin.email)
    answer(page, "Create", email=email)
    grace = team.add("owner", use_link(admin.url, revealed(page), password=PASSWORD))
    page.wait_for_url(f"/settings/users/{grace.id}")
    expect(page.get_by_label("Name")).to_have_value(MARKUP)

    def now(field):
        return admin.get(f"/v1/users/{grace.id}")[field]

    for field, value, button in ("name", "Grace", "Save name"), ("email", new_email("grace"), "Save address"):
        fill(page, **{field: value})
        press(page, button)
        says(page, f"The {button.split()[1]} is changed")
        assert now(field) == value
    press(page, "Create a sign-in link")
    assert use_link(admin.url, revealed(page)).id == grace.id
    press(page, "Create a password link")
    grace = use_link(admin.url, revealed(page), password="staple of the second kind")
    audit(page, "settings-user")

    press(page, "Make admin")
    answer(page, "Make admin")
    expect(page.locator("#account-facts")).to_contain_text("as an instance admin")
    assert now("instance_admin")
    press(page, "Remove as admin")
    expect(page.get_by_role("button", name="Make admin")).to_be_visible()
    assert not now("instance_admin")

    press(page, "Disable")
    answer(page, "Disable")
    expect(dialog(page).get_by_role("alert")).to_contain_text(f"last owner of {team.name}")
    answer(page, "Disable", force=True)
    expect(page.locator("main")).to_contain_text("This user is disabled")
    assert not works(grace)
    press(page, "Enable")
    press(page, "Reset")
    answer(page, "Reset")
    says(page, "is reset")
    assert not now("disabled") and not now("has_password")

    page.goto(f"/settings/users/{admin.id}")
    expect(page.locator("#access button")).to_have_text(["Create a sign-in link", "Create a password link"])


def test_a_long_list_has_pages(browse, team):
    ada = team.add("member")
    keys = [key_of(ada).id for _ in range(3)][::-1]
    page = browse(ada, "/settings/keys?limit=2")
    expect(page.locator("#keys tbody tr")).to_have_count(2)
    page.get_by_role("link", name="Next page").click()
    expect(page.locator("#keys tbody tr")).to_have_id(keys[2])
    page.get_by_role("link", name="First page").click()
    expect(page.locator("#keys tbody tr")).to_have_count(3)
