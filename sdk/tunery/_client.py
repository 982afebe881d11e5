"""The client."""

from __future__ import annotations

from typing import Any, Mapping

from tunery import config
from tunery._api.clusters import Clusters
from tunery._api.environments import Environments
from tunery._api.files import Files
from tunery._api.inference import Inference
from tunery._api.jobs import FineTuning, Jobs
from tunery._api.members import Invitations, Members
from tunery._api.models import Deployments, ModelAliases, Models
from tunery._api.projects import ApiKeys, Projects, Secrets
from tunery._api.uploads import Uploads
from tunery._api.usage import AuditEvents, Usage
from tunery._api.users import Auth, Sessions, Users
from tunery._api.webhooks import WebhookEndpoints
from tunery._api.workspaces import Workspaces
from tunery._http import Http, Route


class Client(Inference):
    """One project on one service. Threads may share it.

    `url` and `api_key` default to TUNERY_URL and TUNERY_API_KEY, and then to what `tunery login` stored.
    `timeout` is the seconds of silence after which a request has failed. `progress` turns progress bars
    on or off; by default they show on a terminal. `project` chooses one where the key is a session's
    access token. An `anonymous` client has no key, and is for signing in.
    """

    def __init__(
        self,
        url: str | None = None,
        api_key: str | None = None,
        *,
        timeout: float = 60.0,
        max_retries: int = 6,
        progress: bool | None = None,
        project: str | None = None,
        anonymous: bool = False,
    ) -> None:
        login = config.Login(config.resolve_url(url), "") if anonymous else config.resolve(url, api_key)
        http = Http(login, project, timeout, max_retries, progress)
        super().__init__(http)
        self.url = http.login.url
        self.api_keys = ApiKeys(http)
        self.audit_events = AuditEvents(http)
        self.auth = Auth(http)
        self.clusters = Clusters(http)
        self.deployments = Deployments(http)
        self.environments = Environments(http)
        self.files = Files(http)
        self.fine_tuning = FineTuning(http)
        self.invitations = Invitations(http)
        self.jobs = Jobs(http)
        self.members = Members(http)
        self.model_aliases = ModelAliases(http)
        self.models = Models(http)
        self.projects = Projects(http)
        self.secrets = Secrets(http)
        self.sessions = Sessions(http)
        self.uploads = Uploads(http)
        self.usage = Usage(http)
        self.users = Users(http)
        self.webhook_endpoints = WebhookEndpoints(http)
        self.workspaces = Workspaces(http)

    def request(
        self, method: str, path: str, *, json: Any = None, query: Mapping[str, Any] | None = None
    ) -> Any:
        """Any route's JSON, with the usual retries and errors. `path` is like `/v1/jobs`."""
        return self._http.call(Route(f"{method.upper()} /{path.lstrip('/')}"), json, query=query)

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Client(url={self.url!r})"
