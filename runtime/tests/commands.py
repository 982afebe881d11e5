"""Attempts of a user's command."""

import json
import sys

from attempts import Attempt


def command_attempt(folder, text, files=None, *, own_env=None, secrets=None, distributed=False, **spec):
    """`files` are the code, by path. The command finds this interpreter as `python`."""
    code = folder / "code"
    (code / "outputs").mkdir(parents=True)
    for name, content in (files or {}).items():
        (code / name).write_text(content)
    if secrets:
        (folder / "secrets.json").write_text(json.dumps(secrets))
    task = {
        "kind": "command",
        "working_dir": str(code),
        "environment_dir": spec.pop("environment_dir", None),
        "env": own_env or {},
        "secrets_file": str(folder / "secrets.json") if secrets else None,
        "distributed": distributed,
    }
    return Attempt(folder, ["bash", "-c", text], task=task, python=sys.executable, **spec)
