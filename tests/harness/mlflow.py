"""A real MLflow tracking server, and a relay in front of it that can misbehave."""

import os
from pathlib import Path

import httpx2

from harness.ports import free_port
from harness.receiver import HOST, Receiver
from harness.servers import Server
from harness.web import Page


class Mlflow(Server):
    """The app that `mlflow server` runs, in a single process, on SQLite unless a `database` is given."""

    def __init__(self, folder, database=None):
        port = free_port()
        self.url = f"http://{HOST}:{port}"
        self.http = httpx2.Client(base_url=self.url, trust_env=False, timeout=120)
        python = Path(os.environ["TUNERY_CACHE_DIR"]) / "tests/mlflow/bin/python"
        env = {
            "HOME": str(folder),
            "MLFLOW_DISABLE_TELEMETRY": "true",
            "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
            "MLFLOW_SERVER_ALLOWED_HOSTS": f"{HOST}:{port}",
            "_MLFLOW_SERVER_FILE_STORE": database or f"sqlite:///{folder}/mlflow.db",
            "_MLFLOW_SERVER_ARTIFACT_ROOT": str(folder / "artifacts"),
        }
        command = [python, "-m", "flask", "--app", "mlflow.server:app", "run", "-h", HOST, "-p", str(port)]
        super().__init__(command, env=env, cwd=folder)

    def answers(self):
        try:
            return bool(self.get("experiments/get-by-name", experiment_name="Default"))
        except httpx2.ConnectError:
            return False

    def get(self, route, **params):
        return self.http.get(f"/api/2.0/mlflow/{route}", params=params).raise_for_status().json()

    def runs(self, experiment):
        """Each with its `info`, and its `params`, `tags` and latest `metrics` by name."""
        found = self.get("experiments/get-by-name", experiment_name=experiment)["experiment"]
        search = {"experiment_ids": [found["experiment_id"]]}
        runs = self.http.post("/api/2.0/mlflow/runs/search", json=search).json().get("runs", [])
        return [
            {"info": run["info"]}
            | {kind: {pair["key"]: pair["value"] for pair in pairs} for kind, pairs in run["data"].items()}
            for run in runs
        ]

    def history(self, run_id, key):
        points = self.get("metrics/get-history", run_id=run_id, metric_key=key, max_results=25_000)
        return sorted((point.get("step", 0), point["value"]) for point in points.get("metrics", []))


class Relay(Receiver):
    """Serves MLflow below /tracking. For each route in `loses`, one answer is lost on its way back."""

    def __init__(self, mlflow, authorization=None):
        super().__init__(self._relay)
        self._mlflow, self._authorization = mlflow, authorization
        self.url += "/tracking/"
        self.is_down, self.loses = False, set()

    def _relay(self, request):
        if self.is_down:
            return Page(b"<html>", status=502)
        if request.headers.get("authorization") != self._authorization:
            return Page(status=401)
        path, kind = request.path.removeprefix("/tracking"), {"Content-Type": "application/json"}
        answer = self._mlflow.http.request(request.method, path, content=request.body, headers=kind)
        route = "metrics" if b'"metrics"' in request.body else path.removeprefix("/api/2.0/mlflow/")
        if route in self.loses:
            self.loses.remove(route)
            return None
        return Page(answer.content, status=answer.status_code)
