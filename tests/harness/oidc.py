"""npm's oidc-provider, and a browser's way through its pages."""

import json
import os
import re
import subprocess
from pathlib import Path

import httpx2

from harness.ports import free_port

SCRIPT = Path(__file__).parents[1] / "oidc" / "provider.js"
CLIENT = {"TUNERY_OIDC_CLIENT_ID": "tunery", "TUNERY_OIDC_CLIENT_SECRET": "a secret: with +/% in it"}


class Provider:
    def __init__(self, folder):
        self._port, self._file, self._people = free_port(), folder / "people.json", {}
        self.issuer = f"http://127.0.0.1:{self._port}"

    def start(self, public_url):
        """With a new signing key."""
        assert "TEST_OIDC" in os.environ, "tests/setup.sh installs the provider"
        command = ["node", SCRIPT, str(self._port), f"{public_url}/v1/auth/oidc/callback", self._file]
        self._process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        assert "listening\n" in iter(self._process.stdout.readline, "")

    def stop(self):
        self._process.terminate()
        self._process.communicate()

    def knows(self, subject, **claims):
        self._people[subject] = claims
        self._file.write_text(json.dumps(self._people))

    def visit(self, url, subject):
        """Signs in and consents, or without a subject declines. Gives the address to go back to."""
        with httpx2.Client(base_url=self.issuer, trust_env=False, timeout=60) as browser:
            while url.startswith(("/", f"{self.issuer}/")):
                page = browser.get(url)
                if not page.is_redirect:
                    assert page.is_success, page.text
                    prompt = re.search(r'name="prompt" value="(\w+)"', page.text)[1]
                    form = {"prompt": prompt, "login": subject, "password": "any"}
                    page = browser.post(url, data=form) if subject else browser.get(f"{url}/abort")
                url = page.headers["location"]
        return url
