"""The SDK's methods for projects, people, clusters and webhooks, each against the real service."""

from urllib.parse import parse_qs, urlsplit

import pytest

import tunery
from harness import receiver, tuneryd
from harness.waiting import until

PASSWORD = "a long enough password"


@pytest.fixture(scope="module")
def admin(tmp_path_factory):
    with tuneryd.standalone(tmp_path_factory.mktemp("admin"), **receiver.SETTINGS) as up:
        yield tunery.Client(up.client.url, up.client.key)


def token_of(url):
    return parse_qs(urlsplit(url).query)["token"][0]


def test_projects_keys_secrets_usage_and_audit(admin):
    project = admin.projects.create(name="lab")
    assert admin.projects.change(project.id, max_gpus=2).max_gpus == 2 == admin.projects.get("lab").max_gpus
    assert admin.projects.change(project.id, max_gpus=None) in admin.projects.list()
    key = admin.api_keys.create(name="owner", project_id=project.id, role="owner")
    admin.api_keys.change_limits(key.id, requests_per_minute=5000)
    assert admin.api_keys.limits(key.id).requests_per_minute == 5000

    owner = tunery.Client(admin.url, key.value)
    secret = owner.secrets.create(name="TOKEN", value="x")
    assert list(owner.secrets.list()) == [secret] and owner.secrets.delete(secret.id).deleted
    assert len(list(owner.audit_events.list(key_id=key.id))) == 2
    owner.files.create(b"12345", "five", purpose="user_data")
    [total] = until(lambda: list(owner.usage.list(group_by="")))
    assert "stored_bytes" in total and "stored_bytes" in owner.usage.csv(group_by="").splitlines()[0]
    assert owner.api_keys.delete(owner.api_keys.list().first().id).deleted
    assert admin.projects.delete(project.id, confirm="lab").deleted


def test_a_user_is_invited_signs_in_and_acts_in_the_chosen_project(admin):
    stranger, email = tunery.Client(admin.url, anonymous=True), "ada@example.test"
    one, two = (admin.projects.create(name=name).id for name in ("one", "two"))
    spare = admin.invitations.create(one, email="bo@example.test", role="viewer")
    assert admin.invitations.delete(one, admin.invitations.list(one).first().id).id == spare.id
    token = token_of(admin.invitations.create(one, email=email, role="member").link)
    assert stranger.auth.methods().password and stranger.auth.preview_link(token).email == email
    user = stranger.auth.use_link(token, password=PASSWORD).user
    admin.members.create(two, user=email, role="member")
    assert admin.members.change(two, user.id, role="viewer") == admin.members.list(two).first()

    session = stranger.auth.sign_in(email=email, password=PASSWORD).session
    with pytest.raises(tunery.AuthenticationFailed):
        stranger.users.me()
    access_token = stranger.auth.refresh(refresh_token=session.refresh_token).access_token
    ada = tunery.Client(admin.url, access_token, project="two")
    with pytest.raises(tunery.PermissionDenied):
        ada.files.create(b"x", "x")
    assert ada.users.change_me(name="Ada").name == ada.users.me().name == admin.users.get(email).name == "Ada"
    [other] = (found for found in ada.sessions.list() if found.id != session.id)
    assert ada.sessions.delete(other.id).deleted
    assert ada.users.change_password(current_password=PASSWORD, new_password=PASSWORD * 2).id == user.id
    assert ada.auth.sign_out().deleted and admin.members.delete(two, user.id, force=True).deleted


def test_users_and_clusters(admin):
    user = admin.users.create(email="cy@example.test")
    assert admin.users.password_link(user.id).link != admin.users.sign_in_link(user.id).link
    assert admin.users.change(user.id, disabled=True) in admin.users.list()
    cluster = admin.clusters.create(name="far")
    assert admin.clusters.rotate_token(cluster.id).token not in (None, cluster.token)
    assert admin.clusters.change("far", maintenance="Painting").id == admin.clusters.get("far").id
    assert admin.clusters.abandon_work("far").id in [found.id for found in admin.clusters.list()]


def test_webhook_endpoints(admin):
    hooks = admin.webhook_endpoints
    with receiver.Receiver() as listening:
        made = hooks.create(name="ci", url=listening.url, event_types=hooks.event_types())
        assert hooks.change(made.id, name="new") == hooks.get(made.id) == hooks.list().first()
        assert hooks.rotate_secret(made.id).signing_secret not in (None, made.signing_secret)
        assert hooks.test(made.id, event_type="file.failed").success
        admin.files.create(b'{"text": "Hello"}\n', "texts.jsonl")
        delivery = until(hooks.deliveries(made.id, status="succeeded").first)
        assert hooks.redeliver(made.id, delivery.id).event == delivery.event
        assert hooks.delete(made.id).deleted
