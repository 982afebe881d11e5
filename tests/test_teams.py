"""Users, members, invitations and keys."""

import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from harness import servers, tuneryd
from harness.client import Client
from harness.people import (
    PASSWORD,
    Team,
    code,
    delete,
    key_of,
    new_email,
    new_user,
    post,
    refused,
    use_link,
    works,
)
from harness.waiting import until

KEYS, ME = "/v1/api_keys", "/v1/users/me"


@pytest.fixture(scope="module")
def lab(tmp_path_factory, postgres, s3):
    with tuneryd.apart(tmp_path_factory.mktemp("lab"), postgres, s3) as setup:
        yield setup


@pytest.fixture
def admin(lab):
    return lab.client


@pytest.fixture
def team(admin):
    return Team(admin)


def in_an_hour():
    return int(time.time()) + 3600


def test_an_invitation_makes_an_account_once(lab, team):
    owner, email = team.add("owner"), new_email()
    replaced = owner.post(team.invitations, email=email, role="owner")["link"]
    link = owner.post(team.invitations, email=email, role="viewer")["link"]
    [listed] = owner.every(team.invitations)
    assert (listed["email"], listed["invited_by"]) == (email, owner.id) and "link" not in listed
    assert link.partition("=")[2] not in servers.sql(lab.database_url, "SELECT links FROM links")

    bob = use_link(owner.url, link, password=PASSWORD, name="Bob")
    assert team.roles() == {owner.id: "owner", bob.id: "viewer"} and bob.user["name"] == "Bob"
    assert works(bob.again()) and refused(bob, 403, "POST", team.invitations, email=new_email())
    assert {code(post(owner.url, spent, password=PASSWORD), 404) for spent in (link, replaced)}
    assert refused(owner, 409, "POST", team.invitations, email=email) == "already_a_member"
    actions = [event["action"] for event in owner.every("/v1/audit_events")]
    assert actions[:3] == ["member.added", "invitation.accepted", "invitation.created"]


def test_an_invitation_never_opens_an_account_that_exists(admin, team):
    owner, root = team.add("owner"), new_user(admin, instance_admin=True)
    link = owner.post(team.invitations, email=root.email)["link"]
    assert code(post(owner.url, link, password="the owner's choice"), 400) == "invalid_value"
    assert code(post(owner.url, link), 403) == "sign_in_required"
    for holder in owner, key_of(root):
        assert refused(holder, 403, "POST", link) == "sign_in_required"
    assert root.post(link)["session"] is None and team.roles()[root.id] == "member"


def test_an_address_that_only_an_owner_vouched_for_names_nobody(admin, team):
    owner, elsewhere = team.add("owner"), Team(admin)
    bob = use_link(admin.url, owner.post(team.invitations, email=new_email())["link"], password=PASSWORD)
    assert refused(admin, 404, "POST", elsewhere.members, user=bob.email) == "user_not_found"
    assert refused(admin, 409, "POST", f"/v1/users/{bob.email}", instance_admin=True) == "email_not_verified"
    assert not admin.post(elsewhere.members, user=bob.id)["email_verified"]
    assert admin.post(elsewhere.members, user=owner.email)["id"] == owner.id
    assert refused(admin, 409, "POST", elsewhere.members, user=owner.email) == "already_a_member"


def test_a_link_ends_with_its_time_or_with_its_makers_right(admin, team):
    first, second, root = team.add("owner"), team.add("owner"), new_user(admin, instance_admin=True)
    key = key_of(first, role="owner")

    def is_open(made):
        return admin.http.get(made["link"]).is_success

    brief = first.post(team.invitations, email=new_email(), expires_in=1)
    withdrawn, by_key, by_second = (c.post(team.invitations, email=new_email()) for c in (first, key, second))
    by_root = root.post(f"/v1/users/{first.id}/password_link")
    assert all(map(is_open, (withdrawn, by_key, by_second, by_root)))
    delete(first, f"{team.invitations}/{withdrawn['id']}")
    delete(first, f"{KEYS}/{key.id}")
    for role in "member", "owner":
        first.post(f"{team.members}/{second.id}", role=role)
    admin.post(f"/v1/users/{root.id}", instance_admin=False)
    assert not any(map(is_open, (withdrawn, by_key, by_second, by_root)))
    until(lambda: not is_open(brief))


def test_a_reset_leaves_no_way_back_to_whoever_had_the_account(admin, team):
    stolen = new_user(admin, instance_admin=True)
    links = [stolen.post(team.invitations, email=new_email(), role="owner")["link"]]
    links.append(stolen.post("/v1/users", email=new_email(), instance_admin=True)["link"])
    admin.post(f"/v1/users/{stolen.id}", reset_sign_in=True)
    assert {code(post(admin.url, link, password=PASSWORD), 404) for link in links} == {"link_not_found"}


def test_a_session_chooses_among_its_users_projects(admin, team):
    ada, second, foreign = new_user(admin), Team(admin), Team(admin)
    assert ada.get(ME)["projects"] == [] and refused(ada, 403, "GET", "/v1/files") == "no_project"
    second.add("member", ada)
    team.add("viewer", ada)
    assert {project["id"] for project in ada.every("/v1/projects")} == {team.id, second.id}
    file = ada.upload(b"text", "a.txt", "user_data")

    def files(client, project):
        return [found.id for found in client.openai.with_options(project=project).files.list()]

    assert files(ada, second.id) == [file.id] and files(ada, team.name) == []
    ada.refusal(403, "DELETE", f"/v1/files/{file.id}", headers={"OpenAI-Project": team.id})
    key = key_of(ada)
    assert files(key, second.name) == files(admin, second.name) == files(key, "proj_" + "a" * 24) == [file.id]
    assert [project["id"] for project in key.get(ME)["projects"] + key.every("/v1/projects")] == [
        second.id
    ] * 2
    for client, project in (ada, foreign), (key, team):
        with pytest.raises(openai.NotFoundError, match="No project"):
            files(client, project.id)
        assert refused(client, 404, "GET", project.members) == "project_not_found"
        assert refused(client, 404, "POST", KEYS, name="more", project_id=project.id) == "project_not_found"
    assert key_of(ada, project_id=team.name).made["role"] == "viewer"


def test_the_last_owner_is_not_lost_by_accident(admin, team):
    first, second = team.add("owner"), team.add("owner")
    with ThreadPoolExecutor(2) as threads:
        answers = threads.map(lambda own: own.http.delete(f"{team.members}/{own.id}"), (first, second))
    assert sorted(answer.status_code for answer in answers) == [200, 409]
    [last] = (person for person in (first, second) if person.id in team.roles())
    route = f"{team.members}/{last.email}"
    assert refused(last, 409, "POST", route, role="member") == "last_owner"
    assert refused(last, 403, "DELETE", f"{route}?force=true") == "insufficient_role"
    assert team.name in admin.refusal(409, "POST", f"/v1/users/{last.id}", json={"disabled": True})["message"]
    delete(admin, route, force=True)
    assert team.roles() == {}
    assert admin.post(f"/v1/users/{team.add('owner').id}", disabled=True, force=True)["disabled"]


def test_members_manage_their_own_keys_and_owners_all(admin, team):
    owner, member, viewer = team.add("owner"), team.add("member"), team.add("viewer")
    keys = [key_of(person) for person in (owner, member, viewer)]
    assert [key.made["role"] for key in keys] == ["member", "member", "viewer"]
    child = key_of(keys[1], role="viewer")
    assert child.made["user_id"] == child.get(ME)["id"] == member.id
    assert [key["id"] for key in member.every(KEYS)] == [child.id, keys[1].id] and len(owner.every(KEYS)) == 4
    for maker, wish in (member, {"role": "owner"}), (keys[0], {"role": "owner"}), (child, {"role": "viewer"}):
        assert refused(maker, 403, "POST", KEYS, name="more", **wish) == "insufficient_role"
    assert refused(owner, 403, "POST", KEYS, name="more", instance_admin=True) == "insufficient_role"
    assert refused(member, 404, "DELETE", f"{KEYS}/{keys[0].id}") == "api_key_not_found"
    assert refused(keys[0], 404, "DELETE", f"{KEYS}/{key_of(owner, role='owner').id}") == "api_key_not_found"
    delete(viewer, f"{KEYS}/{keys[2].id}")
    delete(owner, f"{KEYS}/{child.id}")
    assert [works(key) for key in (*keys, child)] == [True, True, False, False]


def test_a_users_key_is_never_stronger_than_the_user_and_does_not_come_back(lab, admin, team):
    owner, ada = team.add("owner"), team.add("owner")
    key, elsewhere, route = key_of(ada, role="owner"), Team(admin), f"{team.members}/{ada.id}"
    kept = key_of(elsewhere.add("member", ada), project_id=elsewhere.id)
    owner.post(route, role="member")
    assert refused(key, 403, "GET", team.invitations) and key_of(key)
    owner.post(route, role="viewer")
    assert refused(key, 403, "POST", KEYS, name="more") and works(key)
    delete(owner, route)
    lab.admin("add-member", team.name, ada.email, "--role", "owner")
    assert not works(key) and works(kept)

    lab.admin("disable-user", ada.email)
    lab.admin("enable-user", ada.email)
    assert not works(kept) and not works(ada) and works(ada.again())


def test_instance_admins_manage_users_but_cannot_lock_themselves_out(admin, team):
    root, owner = new_user(admin, instance_admin=True), team.add("owner")
    key, guest_key = key_of(root, instance_admin=True), key_of(root, project_id=team.id)
    assert key.get(f"/v1/users/{owner.email}")["projects"][0]["role"] == "owner" and works(guest_key)
    assert refused(key, 409, "POST", "/v1/users", email=owner.email.upper()) == "email_taken"
    assert refused(key, 400, "POST", "/v1/users", email="ada") == "invalid_value"
    for lesser in owner, guest_key:
        assert (
            refused(lesser, 403, "POST", f"/v1/users/{owner.id}", instance_admin=True) == "insufficient_role"
        )
    assert refused(owner, 400, "POST", ME, name="Ada", instance_admin=True)
    for change in {"disabled": True}, {"instance_admin": False}:
        assert refused(key, 409, "POST", f"/v1/users/{root.id}", **change) == "own_account"

    admin.post("/v1/projects/default/members", user=root.id, role="viewer")
    admin.post(f"/v1/users/{root.id}", instance_admin=False)
    assert works(key) and refused(key, 403, "GET", "/v1/users") and not works(guest_key)


def lasting_grants(team, member):
    user = f"/v1/users/{member.id}"
    return [
        (KEYS, {"name": "more", "expires_at": in_an_hour() + 30 * 86_400}),
        (team.invitations, {"email": new_email()}),
        (team.members, {"user": new_user(team.admin).id}),
        (f"{team.members}/{member.id}", {"role": "owner"}),
        ("/v1/users", {"email": new_email()}),
        (user, {"instance_admin": True}),
        (user, {"email": new_email()}),
        (user, {"disabled": False}),
        (user, {"reset_sign_in": True}),
        (f"{user}/password_link", {}),
        (f"{user}/sign_in_link", {}),
        ("/v1/clusters", {"name": team.name}),
        ("/v1/clusters/hpc/rotate_token", {}),
    ]


def test_a_key_with_an_end_gives_no_access_beyond_it(admin, team):
    member, end = team.add("member"), in_an_hour()
    key = key_of(admin, instance_admin=True, expires_at=end)
    assert key_of(key).made["expires_at"] == end and key_of(key, expires_at=end - 1)
    for route, body in lasting_grants(team, member):
        assert refused(key, 403, "POST", route, **body) == "outlives_key", route
    key.post(f"{team.members}/{member.id}", role="viewer")


def test_anyone_but_the_last_owner_can_leave_and_no_key_leaves_for_them(team):
    owner, viewer = team.add("owner"), team.add("viewer")
    key, own_place = key_of(viewer), f"{team.members}/{viewer.id}"
    assert refused(key, 403, "DELETE", own_place) == "insufficient_role"
    assert refused(viewer, 403, "DELETE", f"{team.members}/{owner.id}") == "insufficient_role"
    assert refused(owner, 409, "DELETE", f"{team.members}/{owner.id}") == "last_owner"
    delete(viewer, own_place)
    assert team.roles() == {owner.id: "owner"} and not works(key)


def test_a_session_gives_lasting_access_only_just_after_signing_in(lab, admin, team):
    root, member = new_user(admin, instance_admin=True), team.add("member")
    assert key_of(root).made["expires_at"] is None
    servers.sql(lab.database_url, "UPDATE sessions SET created_at = now() - interval '16 minutes'")
    renewed = post(root.url, "/v1/auth/refresh", refresh_token=root.session["refresh_token"])
    stale, fresh = Client(root.url, renewed.json()["access_token"]), root.again()
    assert key_of(stale).made["expires_at"] == root.session["expires_at"]
    for route, body in lasting_grants(team, member):
        assert refused(stale, 403, "POST", route, **body) == "sign_in_again", route
        fresh.post(route, **body)


def test_a_key_expires_and_notes_its_use_once_a_minute(lab, team):
    owner = team.add("owner")
    assert refused(owner, 400, "POST", KEYS, name="old", expires_at=1) == "invalid_value"
    key = key_of(owner, expires_at=in_an_hour())

    def noted():
        return servers.sql(lab.database_url, f"SELECT last_used_at FROM api_keys WHERE id = '{key.id}'")

    def change(setting):
        servers.sql(lab.database_url, f"UPDATE api_keys SET {setting} WHERE id = '{key.id}'")

    assert key.made["last_used_at"] is None and works(key) and owner.every(KEYS)[0]["last_used_at"]
    first = noted()
    assert works(key) and noted() == first
    change("last_used_at = last_used_at - interval '1 minute'")
    assert works(key) and noted() > first
    change("expires_at = now()")
    assert "expired" in key.refusal(401, "GET", "/v1/files")["message"]
    assert works(Client(key.url, lab.admin("create-key", "ci", "--expires-in-days", "1")))
    assert lab.client.every(KEYS)[0]["expires_at"] > in_an_hour()
