"""A new project's keys, users, sessions and invitations, each made when first asked for."""

from functools import cached_property
from urllib.parse import parse_qs, urlsplit

from harness import people

ROLES = ["viewer", "member", "owner"]


class Staff:
    def __init__(self, world):
        self.new, self._admin, self.project_name = world, world.admin, world.name
        self.project = self._admin.post("/v1/projects", json={"name": self.project_name})["id"]
        self.keys = {role: world.caller(self._new_key(role)["value"]) for role in ROLES}
        self._owner = self.keys["owner"]

    def _make(self, path, **body):
        return self._owner.post(path, json=body)["id"]

    def _new_key(self, role):
        return self._admin.post(
            "/v1/api_keys", json={"name": "test", "role": role, "project_id": self.project}
        )

    def _new_user(self, role=None):
        made = self._admin.post("/v1/users", json={"email": self.new.email})
        if role:
            self._admin.post(f"/v1/projects/{self.project}/members", json={"user": made["id"], "role": role})
        return made

    def _sign_in(self, user):
        return self.new.caller().post(self._admin.post(f"/v1/users/{user}/sign_in_link")["link"])["session"]

    def new_session(self, role):
        return self.new.caller(self._sign_in(self._new_user(role)["id"])["access_token"])

    @cached_property
    def key(self):
        return self._new_key("viewer")["id"]

    @cached_property
    def user(self):
        return self._new_user("viewer")["id"]

    @cached_property
    def newcomer(self):
        return self._new_user()["id"]

    @cached_property
    def _session(self):
        return self._sign_in(self.user)

    @cached_property
    def person(self):
        return self.new.caller(self._session["access_token"])

    @cached_property
    def session(self):
        return self.person.get("/v1/sessions")["first_id"]

    @cached_property
    def refresh_token(self):
        return self._session["refresh_token"]

    @cached_property
    def password(self):
        """Of `user`, whose `person` it signs in."""
        link = self._admin.post(f"/v1/users/{self.user}/password_link")["link"]
        self._session = self.new.caller().post(link, json={"password": people.PASSWORD})["session"]
        return people.PASSWORD

    @cached_property
    def email(self):
        return self._admin.get(f"/v1/users/{self.user}")["email"]

    @property
    def link_token(self):
        link = self._admin.post(f"/v1/users/{self.user}/sign_in_link")["link"]
        return parse_qs(urlsplit(link).query)["token"][0]

    @cached_property
    def invitation(self):
        return self._make(f"/v1/projects/{self.project}/invitations", email=self.new.email)
