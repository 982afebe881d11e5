"""A real Prometheus, and the service's own page."""

import re
from pathlib import Path

import httpx2
import yaml

from harness.ports import free_port
from harness.servers import Server

DEPLOY = Path(__file__).parents[2] / "deploy"


class Prometheus(Server):
    """With the shipped configuration, other targets, and a quicker pace."""

    def __init__(self, folder, token, *urls):
        config = yaml.safe_load((DEPLOY / "prometheus/prometheus.yml").read_text())
        (folder / "token").write_text(token)
        config["global"]["scrape_interval"] = "2s"
        config["rule_files"] = [str(DEPLOY / "prometheus" / name) for name in config["rule_files"]]
        config["scrape_configs"][0] |= {
            "authorization": {"credentials_file": str(folder / "token")},
            "static_configs": [{"targets": [url.removeprefix("http://") for url in urls]}],
        }
        (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
        address = f"127.0.0.1:{free_port()}"
        self.url = f"http://{address}"
        flags = [
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=data",
            f"--web.listen-address={address}",
        ]
        super().__init__(["prometheus", *flags], cwd=folder)

    def answers(self):
        try:
            return httpx2.get(f"{self.url}/-/ready", trust_env=False).is_success
        except httpx2.TransportError:
            return False


def query(url, expression):
    """The value of each series that it gives now."""
    answer = httpx2.get(f"{url}/api/v1/query", params={"query": expression}, trust_env=False, timeout=60)
    assert answer.is_success, f"{expression}: {answer.text}"
    return [float(series["value"][1]) for series in answer.json()["data"]["result"]]


class Scrape:
    def __init__(self, caller):
        response = caller.request("GET", "/metrics")
        assert response.is_success, response.text
        self.text = response.text
        self.samples = [
            (name, dict(re.findall(r'(\w+)="([^"]*)"', labels)), float(value))
            for name, labels, value in re.findall(r"^tunery_(\w+)(\{.*\}|) (\S+)$", self.text, re.M)
        ]

    def __call__(self, name, **labels):
        """The sum of the series that have these labels, or None without any."""
        found = [value for own, has, value in self.samples if own == name and labels.items() <= has.items()]
        return sum(found) if found else None
