"""`tunery run`, and following and steering its jobs, against the service."""

import json
import re
import secrets
import shlex

import pytest

from harness import commands
from harness.client import FINAL
from harness.terminals import Shell
from harness.waiting import until

# Holds at step 30 until the file `go` appears, saving and resuming when asked to.
TRAIN = """
import os, sys, time
from tunery import job

step = int((job.resume_dir() / "step").read_text()) if job.resume_dir() else 0
while step < 60:
    if step != 30 or os.path.exists(sys.argv[1]):
        step += 1
        job.log(step, loss=3 / step, total_steps=60)
        print("did", step)
    if job.should_suspend():
        with job.checkpoint(step) as folder:
            (folder / "step").write_text(str(step))
        job.suspend()
    time.sleep(0.01)
"""
TRIAL = """
import sys
from tunery import job

x = float(sys.argv[1])
job.log(1, loss=abs(x - 2), f1=x)
sys.exit(x == 2)
"""


@pytest.fixture
def admin(up):
    """On the clusters of `up`, only an instance admin runs own code."""
    return up.client


@pytest.fixture
def shell(tmp_path, admin):
    yield Shell(tmp_path, admin)
    # A job that a failed test has left would hold the cluster's only slot.
    for job in admin.get("/v1/jobs", limit=10)["data"]:
        if job["status"] not in FINAL:
            admin.post(f"/v1/jobs/{job['id']}/cancel")


@pytest.fixture
def name():
    return f"cli-{secrets.token_hex(4)}"


def test_one_command_runs_a_script_on_two_nodes(tmp_path, hpc):
    shell = Shell(tmp_path, hpc.client)
    script = "import os, sys\nprint('rank {RANK} of {WORLD_SIZE}'.format(**os.environ), *open(sys.argv[2]))"
    shell.write({"bert.py": script, "large.yml": "large"})
    words = shlex.split("run --nodes 2 --gpus-per-node 2 --name train_bert -- python bert.py -c large.yml")
    assert "admin" in shell.run(*words, status=2).stderr.splitlines()[-1]

    commands.allow(hpc.client, hpc.cluster)
    printed = shell.run(*words).stdout
    found = re.findall(r"^\[(\d)\] .*rank (\d) of 4 large$", printed, re.MULTILINE)
    assert sorted(found) == [("0", "0"), ("0", "1"), ("1", "2"), ("1", "3")], printed
    assert re.findall(r"rank (\d) of", shell.run("logs", "train_bert", "--node", 1).stdout) in (
        ["2", "3"],
        ["3", "2"],
    )


def test_local_inputs_secrets_and_outputs_make_a_pipeline(shell, name):
    shell.write({"a b.txt": "a", "pets/cat/1.txt": "b", "more.tgz": commands.archive({"x": "c"})})
    shell.write({".gitignore": "pets\n", "join.sh": 'test ! -e pets && cat "$@" && printf %s "$WORD$TOKEN"'})
    shell.run("secrets", "set", name, stdin="hunter2-hunter2\n")
    first = shell.run(
        *["run", "-d", "--input", "a=a b.txt", "--input", "pets=pets", "--unpack", "more=more.tgz"],
        *["-e", "WORD=d", "--secret", f"TOKEN={name}", "--output", "joined", "--"],
        "sh join.sh ${{inputs.a}} ${{inputs.pets}}/cat/1.txt ${{inputs.more}}/x > ${{outputs.joined}}/all",
    ).stdout.strip()
    second = "cut -c 1-11 ${{inputs.in}}/all | tee outputs/cut"
    result = shell.run("run", "--no-code", "--input", f"in={first}/joined", "--name", name, "--", second)
    assert "abcdhunter2\n" in result.stdout

    (file,) = shell.json("download", name, "outputs/")
    assert (shell.folder / file["local_path"]).read_text() == "abcdhunter2\n"
    assert "cut" not in shell.run("workspace", "diff").stdout
    assert "It has: logs, outputs." in shell.error("download", name, "model")
    assert "no attempt 9" in shell.error("logs", name, "--attempt", 9)
    assert "`--host`" in shell.error("secrets", "set", name, "--host", "https://example.org", stdin="x")
    assert name in shell.run("secrets", "list").stdout
    shell.run("secrets", "delete", name)
    assert name not in [secret["name"] for secret in shell.json("secrets", "list")]


def test_the_exit_status_follows_the_job_and_its_text_stays_text(shell, name):
    command = r"printf '\033]0;title\007\033[2J\033[31mred\033[0m\n'; exit 7"
    job = shell.json("run", "--no-code", "--name", f"{name}\u202e", "--", command, status=1)
    assert job["error"]["code"] == "command_failed"
    assert "\x1b]0;title\x07" in shell.run("logs", "-f", job["id"][-8:], status=1).stdout
    for words in (["logs", job["id"]], ["jobs", job["id"]], ["jobs"], ["watch", job["id"]]):
        with shell.on_terminal(*words) as terminal:
            assert terminal.status() == (words[0] == "watch")
            assert not re.search("\x1b]|\x07|\x1b\\[2J|\u202e", terminal.raw)
            assert words[0] != "logs" or "\x1b[31mred" in terminal.raw
            assert words != ["jobs"] or max(map(len, terminal.screen().splitlines())) <= 100


def test_ctrl_c_detaches_and_the_job_can_be_watched_paused_and_resumed(shell, admin, tmp_path):
    shell.write({"train.py": TRAIN})
    with shell.on_terminal("run", "--", "python", "train.py", tmp_path / "go") as terminal:
        terminal.shows("did 30")
        terminal.type("\x03")
        assert terminal.status() == 130
        (job_id,) = re.findall(r"Come back with `tunery logs -f (job-\w+)`", terminal.screen())
    assert admin.job(job_id)["status"] == "running"

    with shell.on_terminal("watch", job_id, columns=70) as terminal:
        screen = terminal.shows(r"█+░+  step 30/60  50%  ETA \d+s\nloss 0.1\n")
        assert re.search("^ +3 │[\u2801-\u28ff]", screen, re.MULTILINE)
        shell.run("pause", job_id)
        until(lambda: admin.runs(job_id)[0]["outcome"])
        terminal.shows("50%\n")
        (tmp_path / "go").touch()
        assert shell.json("resume", job_id, "--priority", "high")["compute"]["priority"] == "high"
        assert terminal.status() == 0
        # Each drawing has replaced the one before.
        assert re.findall(r"step \d+/60", terminal.screen()) == ["step 60/60"]

    events = [json.loads(line) for line in shell.run("watch", job_id, "--json").stdout.splitlines()]
    assert [event["data"]["step"] for event in events if event["type"] == "metrics"] == list(range(1, 61))
    assert events[-1]["data"]["status"] == "succeeded"
    assert re.findall(r"did (\d+)", shell.run("logs", job_id, "--attempt", 3).stdout)[0] == "31"


def test_a_follower_of_a_cancelled_job_says_so(shell, name):
    job_id = shell.run("run", "-d", "--no-code", "--name", name, "--", "sleep", 600).stdout.strip()
    assert "No job has the id or name" in shell.error("cancel", name, "a-slip")
    assert shell.json("jobs", name)["status"] in ("queued", "running")
    assert shell.run("cancel", name).stdout == f"Cancelled {job_id}.\n"
    assert "was cancelled" in shell.run("watch", name, status=3).stderr


def test_a_sweep_is_ranked(shell, name):
    shell.write({"code/try.py": TRIAL, "code/job.yaml": "command: python try.py ${{sweep.x}}"})
    printed = shell.run(
        "run", "-f", "code/job.yaml", "--experiment", name, "--sweep", "x=4,2,1", status=1
    ).stdout
    assert [line.split()[:4] for line in printed.splitlines()] == [
        ["RANK", "SETTINGS", "LOSS", "STATUS"],
        ["1", "x=1", "1", "succeeded"],
        ["2", "x=4", "2", "succeeded"],
        ["-", "x=2", "0", "failed"],
    ]
    for metric, values in (("f1", [4, 1, 2]), ("f1:min", [1, 4, 2])):
        assert [
            job["value"] for job in shell.json("jobs", "--experiment", name, "--rank-by", metric)
        ] == values


def test_a_workspace_is_pushed_compared_and_pulled(shell, name):
    shell.write({"w/a.py": "1", "w/b.py": "2", "w/data.bin": "3", "w/.tuneryignore": "*.bin"})
    first = shell.run("workspace", "push", "w", "--name", name).stdout.strip()
    shell.write({"w/a.py": "changed", "w/c.py": "new"})
    (shell.folder / "w/b.py").unlink()
    assert shell.run("workspace", "diff", "w", "--name", name).stdout == "M a.py\nD b.py\nA c.py\n"

    assert "Kept your changes to a.py." in shell.run("workspace", "pull", name, "-o", "w").stderr

    shell.write({"other/a.py": "never pushed"})
    pull = ["workspace", "pull", name, "-o", "other", "--snapshot", first]
    assert "--force" in shell.error(*pull)
    shell.run(*pull, "--force")
    assert [(shell.folder / "other" / path).read_text() for path in ("a.py", "b.py")] == ["1", "2"]
    assert first in shell.run("workspace", "list").stdout
    assert [one["id"] for one in shell.json("workspace", "list", name)] == [first]


def test_an_environment_comes_straight_from_its_file(shell, name):
    shell.write({"requirements.txt": "# Nothing to fetch.\n"})
    words = ["run", "--workspace", name, "--environment", "requirements.txt", "--"]
    job = shell.json(*words, "python -c 'import importlib.util as u; assert not u.find_spec(\"torch\")'")
    assert job["environment"] == f"{name}@1"
    assert shell.run("env", "create", name, "requirements.txt").stdout == f"{name}@1\n"
    assert "passed its dry run" in shell.run("env", "build", name).stderr
    assert re.search(r"local: ready(.|\n)*# Nothing to fetch", shell.run("env", "show", name, "--log").stdout)

    assert shell.json("env", "create", name, "--with", "six")["extra_packages"] == ["six"]
    assert re.search(rf"{name}@2 +extra_packages", shell.run("env", "list").stdout)
    shell.run("env", "delete", name)
    assert "`tunery env list` lists them." in shell.error("env", "show", name)
