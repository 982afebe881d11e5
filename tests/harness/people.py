"""Users, their sessions and their browsers."""

import secrets

import httpx2

from harness.client import Client, check_against_openapi

PASSWORD = "correct horse battery"


def new_email(name="ada", domain="example.org"):
    return f"{name}-{secrets.token_hex(4)}@{domain}"


def visitor(url, **headers):
    """Has no key, and keeps cookies."""
    hooks = {"response": [check_against_openapi]}
    return httpx2.Client(base_url=url, headers=headers, trust_env=False, timeout=60, event_hooks=hooks)


def post(url, path, **body):
    with visitor(url) as stranger:
        return stranger.post(path, json=body)


def code(response, status):
    assert response.status_code == status, response.text
    return response.json()["error"]["code"]


class Person(Client):
    """A client with a session's access token."""

    def __init__(self, url, response):
        assert response.is_success, response.text
        self.user, self.session = response.json()["user"], response.json()["session"]
        self.id, self.email = self.user["id"], self.user["email"]
        super().__init__(url, self.session["access_token"])

    def again(self, password=PASSWORD):
        return Person(self.url, post(self.url, "/v1/auth/sign_in", email=self.email, password=password))


def use_link(url, link, **body):
    return Person(url, post(url, link, **body))


def new_user(admin, **fields):
    link = admin.post("/v1/users", email=new_email(), **fields)["link"]
    return use_link(admin.url, link, password=PASSWORD)


class Team:
    """A new project."""

    def __init__(self, admin):
        self.admin, self.name = admin, f"team-{secrets.token_hex(4)}"
        self.id = admin.post("/v1/projects", name=self.name)["id"]
        self.members = f"/v1/projects/{self.id}/members"
        self.invitations = f"/v1/projects/{self.id}/invitations"

    def add(self, role, person=None):
        person = person or new_user(self.admin)
        self.admin.post(self.members, user=person.id, role=role)
        return person

    def roles(self):
        return {member["id"]: member["role"] for member in self.admin.every(self.members)}


def key_of(client, **fields):
    made = client.post("/v1/api_keys", name="test", **fields)
    key = Client(client.url, made["value"])
    key.made, key.id = made, made["id"]
    return key


def refused(client, status, method, path, **body):
    return client.refusal(status, method, path, **({"json": body} if body else {}))["code"]


def works(client):
    return client.http.get("/v1/files").is_success


def delete(client, path, **params):
    response = client.http.delete(path, params=params)
    assert response.is_success, response.text
