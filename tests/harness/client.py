"""A project's view of a running service. Every JSON answer is checked against the OpenAPI document."""

import json
import re
import secrets
import ssl
from functools import cache
from pathlib import Path

import httpx2
import jsonschema_rs
import openai

from harness.waiting import until

OPENAPI = Path(__file__).parents[2] / "openapi" / "tunery.json"
DOCUMENT = json.loads(OPENAPI.read_text())
# Literal routes first: /v1/files/imports is not a file's id.
ROUTES = sorted(DOCUMENT["paths"], key=lambda route: route.count("{"))
FINAL = {"succeeded", "failed", "cancelled"}
# Spares each client the reading of the system's certificates.
NO_AUTHORITY = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


@cache
def pattern(route):
    return re.sub(r"{\w+}", "[^/]+", re.sub("{(path|model)}", ".+", route))


@cache
def validator(route=None, method=None):
    """Of a route's answer, or without one of an error."""
    schema = {"$ref": "#/components/schemas/ErrorBody"}
    if route:
        schema = DOCUMENT["paths"][route][method]["responses"]["200"]["content"]["application/json"]["schema"]
    return jsonschema_rs.Draft202012Validator({**schema, "components": DOCUMENT["components"]})


def check_against_openapi(response):
    if not response.headers.get("content-type", "").startswith("application/json"):
        return
    response.read()
    if response.is_success:
        route = next(route for route in ROUTES if re.fullmatch(pattern(route), response.request.url.path))
        validator(route, response.request.method.lower()).validate(response.json())
    else:
        validator().validate(response.json())


def jsonl(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


class Client:
    def __init__(self, url, key, verify=None):
        self.url, self.key = url, key
        self.http = httpx2.Client(
            base_url=url,
            headers={"Authorization": f"Bearer {key}"},
            timeout=300,
            trust_env=False,
            verify=verify or NO_AUTHORITY,
            event_hooks={"response": [check_against_openapi]},
        )
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key=key, http_client=self.http, max_retries=0)

    def get(self, path, **params):
        return self._json(self.http.get(path, params=params))

    def post(self, path, **body):
        return self._json(self.http.post(path, json=body))

    @staticmethod
    def _json(response):
        assert response.is_success, response.text
        return response.json()

    def refusal(self, status, method, path, **options):
        """The error of a request that must fail with this status."""
        response = self.http.request(method, path, **options)
        assert response.status_code == status, response.text
        return response.json()["error"]

    def in_new_project(self, role="owner"):
        project = self.post("/v1/projects", name=f"team-{secrets.token_hex(4)}")
        return self.with_new_key(role, project_id=project["id"])

    def with_new_key(self, role, **where):
        return Client(self.url, self.post("/v1/api_keys", name="test", role=role, **where)["value"])

    def upload(self, content, name="data.jsonl", purpose="fine-tune"):
        content = content if isinstance(content, bytes) else jsonl(content)
        return self.settled(self.openai.files.create(file=(name, content), purpose=purpose).id)

    def settled(self, file_id):
        return until(lambda: self.openai.files.retrieve(file_id), lambda file: file.status != "uploaded")

    def records(self, file_id, limit=1000):
        return self.every(f"/v1/files/{file_id}/records", limit=limit)

    def every(self, path, **params):
        """The items of all of a list's pages."""
        page = self.get(path, **params)
        items = page["data"]
        while page["has_more"]:
            page = self.get(path, after=page["last_id"], **params)
            items += page["data"]
        return items

    def job(self, job_id):
        return self.get(f"/v1/jobs/{job_id}")

    def wait(self, job_id, status="succeeded", timeout=300):
        job = until(lambda: self.job(job_id), lambda job: job["status"] in FINAL | {status}, timeout)
        assert job["status"] == status, job["error"] or job
        return job

    def events(self, job_id):
        """Oldest first."""
        return list(self.openai.fine_tuning.jobs.list_events(job_id, limit=1000))[::-1]

    def steps(self, job_id):
        return [event.data["step"] for event in self.events(job_id) if event.type == "metrics"]

    def attempts(self, job_id):
        return self.get(f"/v1/jobs/{job_id}/attempts")["data"]

    def outcomes(self, job_id):
        return [(attempt["kind"], attempt["outcome"]) for attempt in self.attempts(job_id)]

    def checkpoint_steps(self, job_id):
        return [
            checkpoint.step_number for checkpoint in self.openai.fine_tuning.jobs.checkpoints.list(job_id)
        ]

    def runs(self, job_id):
        return [attempt for attempt in self.attempts(job_id) if attempt["kind"] == "run"]

    def messages(self, job_id):
        return [event.message for event in self.events(job_id) if event.type == "message"]

    def metrics(self, job_id, **filters):
        return self.every(f"/v1/jobs/{job_id}/metrics", **filters)

    def losses(self, job_id):
        return [(point["step"], point["data"]["train_loss"]) for point in self.metrics(job_id)]

    def log(self, job_id, **filters):
        return "".join(lines["text"] for lines in self.every(f"/v1/jobs/{job_id}/logs", **filters))

    def stream(self, job_id, **params):
        """Each server-sent event's name, id and data."""
        with self.http.stream("GET", f"/v1/jobs/{job_id}/stream", params=params) as response:
            assert response.is_success
            fields = {}
            for line in response.iter_lines():
                name, _, value = line.partition(": ")
                fields[name] = value
                if not line:
                    if "event" in fields:
                        yield fields["event"], fields.get("id"), json.loads(fields["data"])
                    fields = {}

    def artifacts(self, job_id):
        return {item["path"]: item for item in self.get(f"/v1/jobs/{job_id}/artifacts")["data"]}

    def ask(self, model, question, **options):
        messages = [{"role": "user", "content": question}]
        settings = {"temperature": 0, "max_tokens": 60, **options}
        return self.openai.chat.completions.create(model=model, messages=messages, **settings)

    def answer(self, model, question):
        return self.ask(model, question).choices[0].message.content
