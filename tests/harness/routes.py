"""A valid request for each operation, and who may make it. `$file` is that attribute of a Holdings."""

import re
from dataclasses import dataclass, field
from operator import attrgetter

from harness.client import DOCUMENT
from harness.lessons import TINY
from harness.people import PASSWORD
from harness.pretend_worker import content_of, ending

REFERENCE = r"\$([\w.]+)"
ANYONE, WORKER, PERSON, ADMIN = "anyone", "worker", "person", "admin"
VIEWER, MEMBER, OWNER = "viewer", "member", "owner"
OPERATIONS = {
    (method.upper(), re.sub(r"{\w+}", "{}", path)): (path, method)
    for path, methods in DOCUMENT["paths"].items()
    for method in methods
}


def filled(template, holdings):
    if isinstance(template, dict):
        return {name: filled(value, holdings) for name, value in template.items()}
    if isinstance(template, list):
        return [filled(value, holdings) for value in template]
    found = isinstance(template, str) and re.fullmatch(REFERENCE, template)
    return attrgetter(found[1])(holdings) if found else template


@dataclass
class Route:
    needs: str
    line: str
    json: object = None
    # The request's other arguments.
    send: dict = field(default_factory=dict)
    status: int = 200
    # What the rightful caller's answer holds, and nobody else's.
    shows: str | None = None
    # Another project's answer, if not 404 for a request that names something and `status` for any other.
    foreign: int | None = None
    # The answers of single callers that break the rule.
    but: dict = field(default_factory=dict)

    def __post_init__(self):
        self.method, self.path = self.line.split()
        self.operation = self.method, re.sub(REFERENCE, "{}", self.path)
        references = re.findall(REFERENCE, f"{self.path} {self.json} {self.send}")
        self.foreign = self.foreign or (
            404 if any("new." not in name for name in references) else self.status
        )

    def ids(self, holdings):
        return [str(attrgetter(name)(holdings)) for name in re.findall(REFERENCE, self.path)]

    def request(self, holdings):
        path = self.operation[1].format(*self.ids(holdings))
        return {"method": self.method, "path": path, **filled({"json": self.json, **self.send}, holdings)}


def in_both_spellings(needs, line, *body, **more):
    return [Route(needs, line.format(jobs), *body, **more) for jobs in ("/v1/jobs", "/v1/fine_tuning/jobs")]


def own_keys(status):
    """Any user manages their own keys, and only those."""
    return {"viewer's session": status, "member's session": status}


QUESTION = {"messages": [{"role": "user", "content": "Hi"}]}
BYTES = {"content": b"notes"}
CONTENTS = {"content": "{sha256} {bytes}\nnotes".format(**content_of(b"notes")).encode()}
SNAPSHOT = "/v1/workspaces/$workspace/snapshots/$snapshot"
ATTEMPT, UNSENT = "/worker/v1/attempts/$attempt", "/worker/v1/checkpoints/$unsent_checkpoint"
LINK = {"params": {"token": "$link_token"}}
UPGRADE = {"headers": {"Connection": "upgrade", "Upgrade": "tunery-tunnel"}}

# fmt: off
ROUTES = [
    Route(ANYONE, "GET /healthz"),
    Route(ANYONE, "GET /readyz"),
    Route(ADMIN, "GET /metrics", shows="tunery_build_info"),
    Route(ANYONE, "GET /v1/auth/methods"),
    Route(ANYONE, "GET /v1/auth/link", send=LINK),
    Route(ANYONE, "POST /v1/auth/link", {}, send=LINK),
    Route(ANYONE, "POST /v1/auth/sign_in", {"email": "$email", "password": "$password"}),
    Route(ANYONE, "POST /v1/auth/refresh", {"refresh_token": "$refresh_token"}),
    # No provider is set here. test_oidc.py goes through both.
    Route(ANYONE, "GET /v1/auth/oidc/start", status=404),
    Route(ANYONE, "GET /v1/auth/oidc/callback", status=404),

    Route(PERSON, "POST /v1/auth/sign_out"),
    Route(PERSON, "GET /v1/sessions", shows="$session"),
    Route(PERSON, "DELETE /v1/sessions/$session"),
    Route(PERSON, "GET /v1/users/me", shows="$user", but={"key": 404}),
    Route(PERSON, "POST /v1/users/me", {"name": "Ada"}),
    # The other project's owner has no password to change.
    Route(PERSON, "POST /v1/users/me/password",
          {"current_password": "$password", "new_password": PASSWORD * 2}, foreign=409),

    Route(ADMIN, "GET /v1/users", send={"params": {"limit": 10_000}}, shows="$user"),
    Route(ADMIN, "POST /v1/users", {"email": "$new.email"}),
    Route(ADMIN, "GET /v1/users/$user"),
    Route(ADMIN, "POST /v1/users/$user", {"instance_admin": True}),
    Route(ADMIN, "POST /v1/users/$user/password_link"),
    Route(ADMIN, "POST /v1/users/$user/sign_in_link"),

    Route(VIEWER, "GET /v1/projects", shows="$project"),
    Route(ADMIN, "POST /v1/projects", {"name": "$new.name"}),
    Route(VIEWER, "GET /v1/projects/$project"),
    Route(ADMIN, "POST /v1/projects/$project", {"max_gpus": 1000}),
    Route(ADMIN, "DELETE /v1/projects/$project", send={"params": {"confirm": "$project_name"}}),
    Route(VIEWER, "GET /v1/projects/$project/members", shows="$user"),
    Route(OWNER, "POST /v1/projects/$project/members", {"user": "$newcomer", "role": "owner"}),
    Route(OWNER, "POST /v1/projects/$project/members/$user", {"role": "owner"}),
    Route(OWNER, "DELETE /v1/projects/$project/members/$user"),
    Route(OWNER, "GET /v1/projects/$project/invitations", shows="$invitation"),
    Route(OWNER, "POST /v1/projects/$project/invitations", {"email": "$new.email"}),
    Route(OWNER, "DELETE /v1/projects/$project/invitations/$invitation"),

    Route(OWNER, "GET /v1/api_keys", shows="$key", but=own_keys(200)),
    Route(OWNER, "POST /v1/api_keys", {"name": "test", "role": "viewer"}, but=own_keys(200)),
    Route(OWNER, "DELETE /v1/api_keys/$key", but=own_keys(404)),
    Route(OWNER, "GET /v1/api_keys/$key/limits"),
    Route(ADMIN, "POST /v1/api_keys/$key/limits", {"requests_per_minute": 1000}),
    Route(OWNER, "GET /v1/audit_events", shows="$key"),
    Route(VIEWER, "GET /v1/usage", send={"params": {"group_by": "project"}}, shows="$project_with_usage"),

    Route(VIEWER, "GET /v1/clusters", shows="$cluster"),
    Route(ADMIN, "POST /v1/clusters", {"name": "$new.name"}),
    Route(VIEWER, "GET /v1/clusters/$cluster"),
    Route(ADMIN, "POST /v1/clusters/$cluster", {"maintenance": "Until noon."}),
    Route(ADMIN, "POST /v1/clusters/$silent_cluster/abandon_work"),
    Route(ADMIN, "POST /v1/clusters/$cluster/rotate_token", {}),

    Route(VIEWER, "GET /v1/files", shows="$file"),
    Route(MEMBER, "POST /v1/files",
          send={"data": {"purpose": "user_data"}, "files": {"file": ("notes.txt", b"notes")}}),
    Route(MEMBER, "POST /v1/files/imports", {"url": "$new.url"}),
    Route(VIEWER, "GET /v1/files/$file"),
    Route(MEMBER, "DELETE /v1/files/$file"),
    Route(VIEWER, "GET /v1/files/$file/content"),
    Route(MEMBER, "POST /v1/files/$file/mapping", {"layout": "chat"}),
    Route(VIEWER, "GET /v1/files/$picture_file/images/$image_hash"),
    Route(VIEWER, "GET /v1/files/$file/records"),
    Route(VIEWER, "GET /v1/files/$file/report"),
    Route(MEMBER, "POST /v1/uploads", {"filename": "notes.txt", "purpose": "user_data", "bytes": 5}),
    Route(MEMBER, "GET /v1/uploads/$upload"),
    Route(MEMBER, "POST /v1/uploads/$upload/parts", send={"files": {"data": b"notes"}}),
    Route(MEMBER, "POST /v1/uploads/$upload/complete", {"part_ids": ["$part"]}),
    Route(MEMBER, "POST /v1/uploads/$upload/cancel"),
    Route(MEMBER, "GET /v1/secrets", shows="$secret"),
    Route(MEMBER, "POST /v1/secrets", {"name": "WORD", "value": "hush"}),
    Route(MEMBER, "DELETE /v1/secrets/$secret"),

    Route(VIEWER, "GET /v1/environments", shows="$environment"),
    Route(MEMBER, "POST /v1/environments", {"name": "vision", "requirements": "six"}),
    Route(VIEWER, "GET /v1/environments/$environment"),
    Route(MEMBER, "DELETE /v1/environments/$environment"),
    Route(VIEWER, "GET /v1/environments/$environment/builds"),
    Route(VIEWER, "GET /v1/workspaces", shows="$workspace"),
    Route(VIEWER, "GET /v1/workspaces/$workspace"),
    Route(MEMBER, "DELETE /v1/workspaces/$workspace"),
    # Names are each project's own, so these three reach the caller's workspace of that name.
    Route(MEMBER, "POST /v1/workspaces/$workspace/contents", send=CONTENTS, foreign=200),
    Route(MEMBER, "POST /v1/workspaces/$workspace/missing", {"sha256": ["$stored_hash"]},
          shows='"sha256":[]', foreign=200),
    Route(MEMBER, "POST /v1/workspaces/$workspace/snapshots", {"files": ["$snapshot_file"]}, foreign=409),
    Route(VIEWER, "GET /v1/workspaces/$workspace/snapshots", shows="$snapshot"),
    Route(VIEWER, f"GET {SNAPSHOT}"),
    Route(MEMBER, f"DELETE {SNAPSHOT}"),
    Route(VIEWER, f"GET {SNAPSHOT}/archive"),
    Route(VIEWER, f"GET {SNAPSHOT}/files"),

    Route(MEMBER, "POST /v1/fine_tuning/jobs", {"model": TINY, "training_file": "$file"}),
    Route(MEMBER, "POST /v1/jobs", {"command": "true"}),
    *in_both_spellings(VIEWER, "GET {}", shows="$job"),
    *in_both_spellings(VIEWER, "GET {}/$finished_job"),
    *in_both_spellings(VIEWER, "GET {}/$finished_job/events"),
    *in_both_spellings(VIEWER, "GET {}/$finished_job/checkpoints", shows="$checkpoint"),
    *in_both_spellings(MEMBER, "POST {}/$job/cancel"),
    *in_both_spellings(MEMBER, "POST {}/$job/pause"),
    *in_both_spellings(MEMBER, "POST {}/$paused_job/resume", {}),
    Route(MEMBER, "POST /v1/jobs/$job", {"name": "renamed"}),
    Route(MEMBER, "PATCH /v1/jobs/$job", {"name": "renamed"}),
    Route(MEMBER, "DELETE /v1/jobs/$finished_job"),
    Route(VIEWER, "GET /v1/jobs/$finished_job/artifacts"),
    Route(VIEWER, "GET /v1/jobs/$finished_job/artifacts/$artifact"),
    Route(VIEWER, "GET /v1/jobs/$finished_job/attempts"),
    Route(MEMBER, "POST /v1/jobs/$running_job/checkpoints"),
    Route(MEMBER, "POST /v1/jobs/$finished_job/checkpoints/$checkpoint", {"pinned": True}),
    Route(VIEWER, "GET /v1/jobs/$finished_job/checkpoints/$checkpoint/files/$artifact"),
    Route(VIEWER, "GET /v1/jobs/$finished_job/ledger"),
    Route(VIEWER, "GET /v1/jobs/$finished_job/logs"),
    Route(VIEWER, "GET /v1/jobs/$finished_job/metrics"),
    Route(VIEWER, "GET /v1/jobs/$finished_job/curves"),
    Route(VIEWER, "GET /v1/jobs/$finished_job/stream"),

    Route(VIEWER, "GET /v1/models", shows="$model"),
    Route(MEMBER, "POST /v1/models", {"files": "$adapter_files"}),
    Route(VIEWER, "GET /v1/models/$model"),
    Route(MEMBER, "DELETE /v1/models/$model"),
    Route(VIEWER, "GET /v1/model_files", send={"params": {"model": "$model"}}),
    Route(VIEWER, "GET /v1/model_files/$model_file", send={"params": {"model": "$model"}}),
    Route(VIEWER, "GET /v1/model_aliases", shows="$alias"),
    Route(MEMBER, "POST /v1/model_aliases", {"name": "bot:live", "model": "$model"}),
    Route(VIEWER, "GET /v1/model_aliases/$alias"),
    Route(MEMBER, "POST /v1/model_aliases/$alias", {"model": "$model"}),
    Route(MEMBER, "DELETE /v1/model_aliases/$alias"),
    Route(MEMBER, "POST /v1/model_aliases/$alias/rollback", {}),
    Route(VIEWER, "GET /v1/deployments", shows="$deployment"),
    Route(MEMBER, "POST /v1/deployments", {"model": "$model"}),
    Route(VIEWER, "GET /v1/deployments/$deployment"),
    Route(MEMBER, "POST /v1/deployments/$deployment", {"max_replicas": 2}),
    Route(MEMBER, "DELETE /v1/deployments/$deployment"),
    Route(VIEWER, "GET /v1/deployments/$deployment/logs"),
    Route(MEMBER, "POST /v1/chat/completions", {"model": "$served_model", **QUESTION}),
    Route(MEMBER, "POST /v1/completions", {"model": "$served_model", "prompt": "Hi"}),
    Route(MEMBER, "POST /v1/classifications", {"model": "$served_classifier", "input": "Hi"}),
    Route(MEMBER, "POST /v1/images/generations", {"model": "$served_painter", "prompt": "A cat"}),

    Route(VIEWER, "GET /v1/webhook_event_types"),
    Route(MEMBER, "GET /v1/webhook_endpoints", shows="$endpoint"),
    Route(MEMBER, "POST /v1/webhook_endpoints",
          {"name": "test", "url": "$new.url", "event_types": ["file.failed"]}),
    Route(MEMBER, "GET /v1/webhook_endpoints/$endpoint"),
    Route(MEMBER, "POST /v1/webhook_endpoints/$endpoint", {"name": "renamed"}),
    Route(MEMBER, "DELETE /v1/webhook_endpoints/$endpoint"),
    Route(MEMBER, "GET /v1/webhook_endpoints/$endpoint/deliveries", shows="$delivery"),
    Route(MEMBER, "POST /v1/webhook_endpoints/$endpoint/deliveries/$delivery/redeliver"),
    Route(MEMBER, "POST /v1/webhook_endpoints/$endpoint/rotate_secret", {}),
    Route(MEMBER, "POST /v1/webhook_endpoints/$endpoint/test", {"event_type": "file.processed"}),

    Route(WORKER, "GET /worker/v1/identity", shows="$cluster"),
    Route(WORKER, "POST /worker/v1/sync", {}, shows="$attempt"),
    Route(WORKER, "POST /worker/v1/inventory", {}),
    Route(WORKER, "GET /worker/v1/tunnel", send=UPGRADE, status=101),
    # One request carries many attempts' lines, so those of a foreign attempt are dropped and not refused.
    Route(WORKER, "POST /worker/v1/feeds", "$log_lines", shows='"offsets":[6]', foreign=200),
    Route(WORKER, f"GET {ATTEMPT}"),
    Route(WORKER, f"GET {ATTEMPT}/base_models/$base_index/$base_file"),
    Route(WORKER, f"GET {ATTEMPT}/blobs/$file_hash"),
    Route(WORKER, f"GET {ATTEMPT}/secrets", shows="hush"),
    Route(WORKER, f"GET {ATTEMPT}/snapshot"),
    Route(WORKER, f"POST {ATTEMPT}/blobs", send=BYTES),
    Route(WORKER, f"POST {ATTEMPT}/checkpoints", {"step": 1, "files": []}),
    Route(WORKER, f"POST {ATTEMPT}/progress", {"phase": "collecting"}),
    Route(WORKER, "POST /worker/v1/attempts/$live_attempt/ending", ending()),
    Route(WORKER, f"POST {UNSENT}/upload"),
    Route(WORKER, f"POST {UNSENT}/blobs", send=BYTES),
    Route(WORKER, f"POST {UNSENT}/result", "stored"),
]
# fmt: on
