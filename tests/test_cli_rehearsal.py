"""`tunery run --local`, with no server."""

import signal

import pytest

from harness import commands
from harness.process_tree import is_alive
from harness.terminals import Shell
from harness.waiting import until

# The first start waits at step 3 for the request, so that what happens does not depend on the clock.
SCRIPT = """
import os, sys, time
from tunery import job

flaws = sys.argv[1:]
first = not os.environ["TUNERY_RESUME_DIR"]
step = 0
if "forgets" not in flaws and job.resume_dir() and "peeks" not in flaws:
    step = int((job.resume_dir() / f"step-{job.rank()}").read_text())
print(f"rank {job.rank()} of {job.world_size()} starts at {step} in state {job.life_state()}")
if "baseline" in flaws:
    job.log(0, loss=9)
while step < 6:
    step += 1
    if "silent" not in flaws and ("late" not in flaws or step > 4):
        job.log(step, loss=1 / step)
    if first and step == 3:
        while not job.should_suspend():
            time.sleep(0.01)
        if "ignores" in flaws:
            continue
        if "unsaved" not in flaws:
            with job.checkpoint(1 if "epochs" in flaws else step, life_state=2) as folder:
                if "empty" not in flaws:
                    (folder / f"step-{job.rank()}").write_text(str(step))
        sys.exit(0) if "leaves" in flaws else job.suspend()
    if not first and "breaks" in flaws:
        job.fail("The optimizer is missing.")
"""


@pytest.fixture
def shell(tmp_path):
    shell = Shell(tmp_path)
    shell.write({"train.py": SCRIPT})
    return shell


def rehearse(shell, *words, status=0):
    return shell.json("run", "--local", "--suspend-seconds", 0, *words, status=status)


def test_a_script_is_suspended_and_seen_to_resume(shell):
    result = shell.run(
        "run", "--local", "--suspend-seconds", 0.1, "--life-state", 1, "--", "python", "train.py"
    )
    assert result.stdout == "rank 0 of 1 starts at 0 in state 1\nrank 0 of 1 starts at 3 in state 2\n"
    assert "Restarting from the checkpoint of step 3, in life state 2." in result.stderr
    assert "It went on at step 4." in result.stderr
    assert result.stderr.endswith("Passed: the script suspended, resumed from step 3 and finished.\n")


@pytest.mark.parametrize("habit", ["baseline", "epochs", "silent"])
def test_sound_habits_are_not_taken_for_faults(shell, habit):
    assert rehearse(shell, "--", "python", "train.py", habit)["ok"]


def test_a_script_that_was_suspended_before_its_first_log_is_not_said_to_log_nothing(shell):
    result = shell.run("run", "--local", "--suspend-seconds", 0, "--", "python", "train.py", "late")
    assert "the first step that it logged was 5." in result.stderr


@pytest.mark.parametrize(
    ("flaws", "problem", "words"),
    [
        ("ignores", "ignored", "to its end"),
        ("leaves", "ignored", "saved step 3 and exited without calling job.suspend()"),
        ("unsaved", "saved_nothing", "suspended but saved nothing"),
        ("empty", "saved_nothing", "step 3 is empty"),
        ("forgets", "began_again", "logged step 1 again, though it had saved step 3. Load from"),
        ("peeks", "began_again", "also restores its step"),
        ("forgets silent", "began_again", "never asked for its checkpoint"),
        ("breaks", "failed", "exited with 1 after the restart: The optimizer is missing."),
    ],
)
def test_each_flaw_is_named(shell, flaws, problem, words):
    verdict = rehearse(shell, "--", f"python train.py {flaws}", status=1)
    assert (verdict["ok"], verdict["problem"]) == (False, problem)
    assert words in verdict["message"]


def test_a_script_that_never_listens_is_stopped_after_the_grace(shell):
    verdict = rehearse(shell, "--grace-seconds", 0.1, "--", "sleep", 600, status=1)
    assert verdict["problem"] == "ignored"
    assert "had not called job.should_suspend() once" in verdict["message"]


def test_a_script_that_ends_before_the_request_has_not_passed(shell):
    verdict = shell.json("run", "--local", "--suspend-seconds", 600, "--", "true", status=1)
    assert verdict["problem"] == "too_short"


def test_several_processes_share_one_checkpoint(shell):
    result = shell.run(
        "run", "--local", "--suspend-seconds", 0, "--processes-per-node", 2, "python", "train.py"
    )
    for rank in (0, 1):
        assert f"rank {rank} of 2 starts at 3 in state 2" in result.stdout
    assert "(2 files, 2 B)" in result.stderr


def test_the_step_after_a_suspended_script_waits_for_its_end(shell):
    assert rehearse(shell, "--", "python train.py && echo exported >> exports")["ok"]
    assert (shell.folder / "exports").read_text() == "exported\n"


def test_inputs_and_outputs_work_however_they_are_quoted(shell):
    odd = 'it\'s a "$file" `x`.txt'
    shell.write({odd: "a", "pets.tar.gz": commands.archive({"cat/1.txt": "b", "../outside": "c"})})
    command = (
        'cat ${{inputs.a}} \'${{inputs.a}}\' "${{ inputs.a }}" "$(echo ${{inputs.pets}})"/cat/* "$DATA"'
        " > ${{outputs.model}}/all && test ! -e ${{inputs.pets}}/../outside"
        " && python -c 'from tunery import job; (job.outputs_dir() / \"own\").touch()'"
    )
    inputs = ["--input", f"a={odd}", "--unpack", "pets=pets.tar.gz", "-e", "DATA=${{inputs.a}}"]
    shell.run("run", "--local", *inputs, "--output", "model", "--", command)
    assert (shell.folder / "outputs/model/all").read_text() == "aaaba"
    assert (shell.folder / "outputs/own").exists()


def test_what_only_a_server_has_is_refused(shell):
    assert "--input a=PATH" in shell.error("run", "--local", "--input", "a=job-123", "--", "true")
    assert "Set TOKEN in this shell" in shell.error("run", "--local", "--secret", "TOKEN", "--", "true")
    assert "Add `--local`" in shell.error("run", "--suspend-seconds", 1, "--", "true")


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_ending_the_rehearsal_ends_the_script_and_clears_up(shell, tmp_path, how):
    (scratch := tmp_path / "scratch").mkdir()
    shell.env["TMPDIR"] = str(scratch)
    with shell.on_terminal("run", "--local", "--", "sleep 600 & echo child $!; wait") as terminal:
        child = int(terminal.shows(r"child \d+\n").split()[-1])
        terminal.send(how)
        assert terminal.status() == 130
        assert terminal.screen().endswith("Interrupted.\n")
    until(lambda: not is_alive(child))
    assert list(scratch.iterdir()) == []
