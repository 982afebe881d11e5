"""Which service to call, and with which key: arguments, then the environment, then `tunery login`."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from tunery._local import replacing
from tunery.errors import NotConfigured

DEFAULT_URL = "http://127.0.0.1:8080"


class Login(NamedTuple):
    url: str
    api_key: str

    def __repr__(self) -> str:
        return f"Login(url={self.url!r}, api_key=...)"


def login_path() -> Path:
    folder = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")  # noqa: PTH111
    return Path(folder, "tunery", "login.json")


def resolve_url(url: str | None = None) -> str:
    return _address(url or os.environ.get("TUNERY_URL") or (load_login() or Login(DEFAULT_URL, "")).url)


def resolve(url: str | None = None, api_key: str | None = None) -> Login:
    """A stored key is only ever sent to the address that it was stored for."""
    url = resolve_url(url)
    api_key = api_key or os.environ.get("TUNERY_API_KEY") or (load_login(url) or Login(url, "")).api_key
    if not api_key:
        raise NotConfigured(f"There is no API key for {url}. Run `tunery login`, or set TUNERY_API_KEY.")
    return Login(url, _key(api_key))


def load_login(url: str | None = None) -> Login | None:
    """The login for this address, or else the latest."""
    logins = [login for login in _read() if not url or login.url == _address(url)]
    return logins[0] if logins else None


def save_login(url: str, api_key: str) -> Path:
    login = Login(_address(url), _key(api_key))
    try:
        others = [other for other in _read() if other.url != login.url]
    except NotConfigured:
        others = []
    _write([login, *others])
    return login_path()


def forget_login(url: str | None = None) -> bool:
    """Whether there was one."""
    login = load_login(url)
    if login:
        _write([other for other in _read() if other != login])
    return login is not None


def _read() -> list[Login]:
    try:
        logins = json.loads(login_path().read_bytes())["logins"]
        return [Login(str(login["url"]), str(login["api_key"])) for login in logins]
    except FileNotFoundError:
        return []
    except (OSError, ValueError, KeyError, TypeError):
        raise NotConfigured(f"{login_path()} cannot be read. Run `tunery login` again.") from None


def _write(logins: list[Login]) -> None:
    with replacing(login_path(), 0o600) as file:
        file.write(json.dumps({"logins": [login._asdict() for login in logins]}, indent=2).encode())


def _address(url: str) -> str:
    url = url.strip().rstrip("/")
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or not url.isprintable() or set(url) & set(" ?#"):
        raise NotConfigured(f"{url!r} is not the service's address. Give one like {DEFAULT_URL}.")
    return url[: -len("/v1")] if parts.path.endswith("/v1") else url


def _key(api_key: str) -> str:
    api_key = api_key.strip()
    if not (api_key and api_key.isascii() and api_key.isprintable()):
        raise NotConfigured("The API key is empty, or has characters that no key has. Copy it again.")
    return api_key
