"""A user's command under the supervisor: what it is given, what it leaves, and how it ends."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from attempts import PYTHONPATH
from commands import command_attempt
from tunery_runtime.supervision import diagnosis
from tunery_runtime.supervision.console import Console
from tunery_runtime.supervision.masking import Secrets
from tunery_runtime.supervision.processes import Launch, Ranks
from tunery_runtime.supervision.shared_files import Log

DUMP = "env -0 > outputs/env-${RANK:-alone}"


def variables(attempt, rank="alone"):
    text = (attempt.folder / "code" / "outputs" / f"env-{rank}").read_text()
    return dict(entry.split("=", 1) for entry in text.split("\0") if entry)


def test_it_runs_in_its_code_with_its_variables_and_as_no_rank(tmp_path):
    text = f"{DUMP}; python -c 'from tunery import job; print(job.outputs_dir())'"
    own = {"GREETING": "a 'b' $c", "PYTHONPATH": "lib", "OMP_NUM_THREADS": "3", "TUNERY_RUN_FOLDER": "/"}
    inherited = {"RANK": "7", "SLURM_PROCID": "0", "SLURM_JOB_ID": "5", "TUNERY_LIFE_STATE": "2"}
    attempt = command_attempt(tmp_path, text, own_env=own, node_env=inherited).run()
    env = variables(attempt)
    assert attempt.log() == f"{tmp_path}/code/outputs\n"
    assert (env["GREETING"], env["OMP_NUM_THREADS"], env["SLURM_JOB_ID"]) == ("a 'b' $c", "3", "5")
    assert env["TUNERY_RUN_FOLDER"] == str(tmp_path)
    assert env["PYTHONPATH"] == f"{PYTHONPATH}:lib"
    assert env["PATH"] == f"{Path(sys.executable).parent}:{os.defpath}"
    assert not {"RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_PORT", "SLURM_PROCID", "TUNERY_LIFE_STATE"} & set(
        env
    )


def test_a_built_environment_comes_first_and_keeps_the_sites_libraries(tmp_path):
    built = {
        "path": ["/own/bin"],
        "env": {"CONDA_PREFIX": "/own", "LD_LIBRARY_PATH": "/own/lib", "A": "built"},
    }
    (tmp_path / "environment.json").write_text(json.dumps(built))
    options = {"environment_dir": str(tmp_path), "env": {"LD_LIBRARY_PATH": "/site"}, "own_env": {"A": "own"}}
    env = variables(command_attempt(tmp_path, DUMP, **options).run())
    assert env["PATH"] == f"/own/bin:{os.defpath}"
    assert (env["CONDA_PREFIX"], env["LD_LIBRARY_PATH"], env["A"]) == ("/own", "/own/lib:/site", "own")


def test_on_several_nodes_each_process_knows_its_place_and_may_start_its_own_launcher(tmp_path):
    attempt = command_attempt(tmp_path, DUMP, nodes=2).run()
    assert [variables(attempt, rank)["WORLD_SIZE"] for rank in (0, 1)] == ["2", "2"]
    assert not {"PET_MAX_RESTARTS", "ACCELERATE_USE_CPU"} & set(variables(attempt, 1))


def test_without_bash_it_runs_in_sh(tmp_path):
    attempt = command_attempt(tmp_path, "echo $0")
    attempt.write("spec.json", json.dumps({**attempt.spec, "command": ["no-bash", "-c", "echo $0"]}))
    assert attempt.run().log() == "/bin/sh\n"


def test_outputs_are_listed_after_a_failure_and_those_left_out_are_named(tmp_path):
    text = r"""
        cd outputs; mkdir deep; touch 'a b' deep/ü $'new\nline' $'\xff' ../../outputs/named
        ln -s deep link; mkfifo pipe; exit 1
    """
    attempt = command_attempt(tmp_path, text).run("error")
    assert sorted(attempt.exit()["outputs"]) == ["code/outputs/a b", "code/outputs/deep/ü", "outputs/named"]
    assert [line.partition("will not be collected: ")[2] for line in attempt.log().splitlines()] == [
        "it is a link; copy the file instead.",
        "its name holds a control character.",
        "it is not a plain file.",
        "its name is not UTF-8.",
    ]


@pytest.mark.parametrize(
    ("text", "outcome", "said"),
    [
        (
            "trian --help",
            "error",
            "trian: command not found\nThe command exited with status 127: a program was",
        ),
        ("touch run.sh; ./run.sh", "error", "status 126: a program could not be run; make it executable"),
        ("exit 3", "error", "The command exited with status 3."),
        ("echo (", "error", "line 1: `echo ('"),
        ("sh -c 'kill -SEGV $$'", "error", "ended by signal 11 (Segmentation fault)"),
        ("sh -c 'kill -TERM $$'", "error", "ended by signal 15 (Terminated)"),
        ("sh -c 'kill -KILL $$'", "lost", "was killed (SIGKILL)"),
        ("true && python -c 'raise MemoryError'", "out_of_memory", "MemoryError"),
        ("python -c 'from tunery import job; job.fail(\"No labels.\")'; true", "error", "No labels."),
    ],
)
def test_a_failure_is_explained(tmp_path, text, outcome, said):
    assert said in command_attempt(tmp_path, text).run(outcome).exit()["message"]


@pytest.mark.parametrize("text", ["sh -c 'kill -KILL $$'; exit $?", "sh -c 'kill -KILL $$' || exit 1"])
def test_the_kernels_kill_for_memory_is_seen_through_a_shell(tmp_path, monkeypatch, text):
    verdict = diagnosis.Diagnosis(tmp_path, tmp_path)
    ranks = Ranks(Log(tmp_path / "log"))
    ranks.start(Launch(0, False, [shutil.which("bash"), "-c", text], {"PATH": os.defpath}, tmp_path))
    [rank] = ranks.running.values()
    while rank.copy_output():
        pass
    rank.process.wait()
    assert verdict.of(rank, warned=False).outcome != "out_of_memory"
    monkeypatch.setattr(diagnosis, "kernel_oom_kills", lambda: sys.maxsize)
    assert verdict.of(rank, warned=False).outcome == "out_of_memory"


KEY = "-----BEGIN KEY-----\nc2VjcmV0IGtleQ\n-----END KEY-----\n"
LEAK = """
import json, os
from tunery import job
token, key = os.environ.pop("TOKEN"), os.environ["KEY"]
print(token, key, repr(key), json.dumps(key), key.splitlines()[1])
job.message(f"Using {token} and {key}")
job.fail(f"{token} was refused.")
"""


def test_secrets_are_given_and_are_in_nothing_that_is_written(tmp_path):
    secrets = {"TOKEN": "hf_tökén+1", "KEY": KEY, "EMPTY": ""}
    text = 'ln -s x "outputs/$TOKEN"; echo ${#KEY}; python leak.py'
    attempt = command_attempt(tmp_path, text, {"leak.py": LEAK}, secrets=secrets).run("error")
    assert attempt.log().startswith(f"{len(KEY)}\n*** ***\n")
    assert attempt.exit()["message"] == "*** was refused."
    assert attempt.events("message")[0]["message"] == "Using *** and ***\n"
    assert "hf_t" not in attempt.log()
    assert "c2Vj" not in attempt.log()


def shown(chunks, secrets=()):
    log = bytearray()
    console = Console(log.extend, b"", Secrets(secrets))
    for chunk in (*chunks, b""):
        console.feed(chunk)
    return log.decode(), console.tail()


def test_a_secret_is_masked_wherever_a_write_ends():
    secrets = ["abcabd", "abcabd-longer", "x\ny"]
    text = b"abcabcabd abcabd-longer x\ny abcabd-long\nabc"
    masked = "abc*** *** *** ***-long\nabc\n"
    for size in range(1, len(text) + 1):
        chunks = [text[at : at + size] for at in range(0, len(text), size)]
        assert shown(chunks, secrets) == (masked, masked.strip())


@pytest.mark.parametrize("secret", ["pä'ss\\word", "pä\"ss'word", "pa\\'ssword\\"])
def test_a_secret_is_masked_however_python_or_json_quotes_it(secret):
    script = """if True:
        import json, os
        from tunery.job._secrets import mask
        for text in os.environ["TOKEN"], '"' + os.environ["TOKEN"]:
            quoted = [repr(text), ascii(text), text.encode()]
            quoted += [json.dumps(text), json.dumps(text, ensure_ascii=False)]
            print(*quoted)
            os.write(2, mask(" ".join(map(str, quoted))).encode())
    """
    env = {"TOKEN": secret, "TUNERY_SECRET_VARIABLES": "TOKEN", "PYTHONUTF8": "1", "PYTHONPATH": PYTHONPATH}
    said = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, check=True)
    for masked in shown([said.stdout], [secret])[0], said.stderr.decode():
        assert masked.count("***") == 10 and "word" not in masked


def test_a_secret_is_masked_where_a_long_line_is_cut():
    log, _ = shown([b"." * 65533 + b"hun", b"ter22\n"], ["hunter22"])
    assert log.replace(".", "").strip() == "***"
