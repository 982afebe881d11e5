"""The settings, their one page, and what a wrong one does."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from harness import tuneryd
from harness.ports import free_port

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/configuration.md").read_text()
# These depend on the account.
FOLDERS = {"TUNERY_DATA_DIR", "TUNERY_CACHE_DIR"}


def settings(*command):
    """Each variable of this command and those below it, with its default if it has one."""
    text = "\n".join(tuneryd.help_pages(*command).values())
    found = {}
    for option in re.split(r"^ +(?=--)", text, flags=re.M):
        if variable := re.search(r"\[env: (\w+)", option):
            default = re.search(r"\[default: ([^]]+)\]", option)
            found[variable[1]] = default[1] if default and variable[1] not in FOLDERS else None
    return found


def test_the_page_lists_each_setting_once_with_its_default():
    tables = PAGE.partition("## Settings")[2].partition("## Read by libraries")[0]
    rows = re.findall(r"^\| `(\w+)` \| ?(?:`([^`]+)` \|)?", tables, re.M)
    assert sorted((name, default or None) for name, default in rows) == sorted(settings().items())


@pytest.mark.parametrize(
    ("wrong", "remedy"),
    [
        ("TUNERY_LISTN", "Did you mean TUNERY_LISTEN?"),
        ("TUNERY_DATABASE_URL", "Did you mean DATABASE_URL?"),
        ("TUNERY_max_streams", "Did you mean TUNERY_MAX_STREAMS?"),
        ("TUNERY_COLOUR", "Unset it"),
    ],
)
def test_a_misspelt_variable_stops_the_start_and_its_value_is_not_shown(wrong, remedy):
    for command in ["serve", "--listen", f"127.0.0.1:{free_port()}"], ["worker", "--profile", "none.toml"]:
        result = tuneryd.run(*command, **{wrong: "hunter2"})
        assert result.returncode == 2 and f"{wrong} is no setting. {remedy}" in result.stderr
        assert "hunter2" not in result.stderr


def test_the_variables_of_clients_jobs_tests_and_kubernetes_are_harmless():
    sources = [*(ROOT / "sdk/tunery").rglob("*.py"), *(ROOT / "runtime/tunery_runtime").rglob("*.py")]
    sources += [*(ROOT / "worker/src").rglob("*.rs"), ROOT / ".ci/run", ROOT / "tests/setup.sh"]
    names = {name for file in sources for name in re.findall(r"\bTUNERY_[A-Z_]*[A-Z]\b", file.read_text())}
    others = dict.fromkeys(names - settings().keys(), "1")
    assert {"TUNERY_API_KEY", "TUNERY_RUN_FOLDER", "TUNERY_SAMPLES"} <= others.keys()
    links = {
        "TUNERY_SERVICE_HOST": "127.0.0.1",
        "TUNERY_API_SERVICE_PORT_HTTP": "80",
        "TUNERY_PORT": "tcp://127.0.0.1:80",
        "TUNERY_PORT_80_TCP_PROTO": "tcp",
    }
    result = tuneryd.run("openapi", **others, **links)
    assert result.returncode == 0, result.stderr


def test_a_bad_value_stops_the_start_with_its_variables_name(postgres, tmp_path):
    (tmp_path / "file").touch()
    sound = {
        "DATABASE_URL": postgres.new_database(),
        "TUNERY_LISTEN": f"127.0.0.1:{free_port()}",
        "TUNERY_STORAGE_URL": (tmp_path / "objects").as_uri(),
    }
    wrong = [(name, "-1") for name, default in settings("serve").items() if (default or "").isdigit()]
    assert len(wrong) > 20
    wrong += [
        ("DATABASE_URL", "nonsense"),
        ("HF_ENDPOINT", "ftp://127.0.0.1"),
        ("TUNERY_LISTEN", "8080"),
        ("TUNERY_LOG_FORMAT", "xml"),
        ("TUNERY_METRICS_TOKEN", ""),
        ("TUNERY_OIDC_TRUST_EMAIL", "perhaps"),
        ("TUNERY_OUTBOUND_ALLOW", "everything"),
        ("TUNERY_PASSWORDS", "false"),
        ("TUNERY_SCRATCH_DIR", str(tmp_path / "file/below")),
        ("TUNERY_SECRET_KEY", "short"),
        ("TUNERY_STORAGE_URL", "ftp://127.0.0.1"),
    ]
    for name, value in wrong:
        result = tuneryd.run("serve", **sound | {name: value})
        assert result.returncode != 0 and name in result.stderr, result.stderr
    assert "TUNERY_TLS_KEY" in tuneryd.run("serve", **sound, TUNERY_TLS_CERT="chain.pem").stderr


def test_a_reader_that_leaves_early_is_no_error_and_a_full_disk_is():
    def print_to(file):
        command = [os.environ["TUNERYD"], "openapi"]
        return subprocess.run(
            command, env=tuneryd.environment(), stdout=file, stderr=subprocess.PIPE, text=True
        )

    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "w") as closed, Path("/dev/full").open("w") as full:
        assert ((result := print_to(closed)).returncode, result.stderr) == (0, "")
        assert (result := print_to(full)).returncode == 1 and "No space left" in result.stderr
