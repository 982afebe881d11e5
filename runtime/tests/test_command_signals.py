"""Signals and suspending, where a rank is a shell around programs."""

import os
import signal
from contextlib import suppress
from pathlib import Path

import pytest

from attempts import wait_for
from commands import command_attempt
from tunery_runtime.supervision.process_table import family

SAVER = """
import time
from tunery import job
print("ready")
while not job.should_suspend():
    time.sleep(0.01)
with job.checkpoint(1) as folder:
    (folder / "state").touch()
try:
    job.suspend()
finally:
    time.sleep(0.2)
    print("tidied up")
"""
FILES = {"saver.py": SAVER, "run.sh": "python saver.py\necho exported"}
LINES = [
    "python saver.py",
    "python saver.py && echo exported",
    "bash run.sh; echo exported",
    "exec python saver.py",
]


def warn_all(attempt, number=signal.SIGTERM):
    """As Slurm does, and with the supervisor last."""
    for process in reversed(family(attempt.supervisors[0].pid)):
        with suppress(ProcessLookupError):
            os.kill(process.pid, number)


def until_ready(attempt, count=1):
    attempt.until(lambda: attempt.log().count("ready") == count)


@pytest.mark.parametrize("line", LINES)
@pytest.mark.parametrize("how", ["request", "TERM", "USR1"])
def test_a_script_saves_and_suspends_and_the_rest_of_the_line_does_not_run(tmp_path, line, how):
    with command_attempt(tmp_path, line, FILES) as attempt:
        until_ready(attempt)
        attempt.request("suspend") if how == "request" else warn_all(attempt, signal.Signals[f"SIG{how}"])
        attempt.wait("suspended")
    assert (attempt.exit()["checkpoint"], attempt.exit()["message"]) == (1, None)
    assert "tidied up" in attempt.log()
    assert "exported" not in attempt.log()


@pytest.mark.parametrize("line", ["bash run.sh; echo exported", "bash quiet.sh"])
def test_a_warning_that_ends_a_program_before_it_reaches_the_shell_is_no_success(tmp_path, line):
    files = {"run.sh": "echo ready\nsleep 1000\nexit", "quiet.sh": "echo ready\nsleep 1000\ntrue"}
    with command_attempt(tmp_path, line, files) as attempt:
        until_ready(attempt)
        supervisor = attempt.supervisors[0].pid
        (program,) = wait_for(lambda: [each for each in family(supervisor) if is_sleep(each.pid)])
        os.kill(supervisor, signal.SIGSTOP)
        os.kill(program.pid, signal.SIGTERM)
        wait_for(lambda: not Path(f"/proc/{program.pid}").exists())
        for number in signal.SIGTERM, signal.SIGCONT:
            os.kill(supervisor, number)
        attempt.wait("suspended")
    assert "exported" not in attempt.log()


def is_sleep(pid):
    return Path(f"/proc/{pid}/comm").read_text() == "sleep\n"


def test_every_rank_gets_to_leave(tmp_path):
    options = {"distributed": True, "processes_per_node": 2}
    with command_attempt(tmp_path, "bash run.sh", FILES, **options) as attempt:
        until_ready(attempt, 2)
        attempt.request("suspend")
        attempt.wait("suspended")
    assert attempt.log().count("tidied up") == 2


def test_a_command_that_ignores_a_request_and_finishes_has_completed(tmp_path):
    line = 'echo ready; until [ -e "$TUNERY_NODE_FOLDER/suspend-requested" ]; do sleep 0.01; done'
    with command_attempt(tmp_path, line) as attempt:
        until_ready(attempt)
        attempt.request("suspend")
        attempt.wait("completed")


def test_a_script_that_hears_the_warning_and_finishes_has_completed(tmp_path):
    files = {"finish.py": SAVER.partition("with job")[0]}
    with command_attempt(tmp_path, "python finish.py; echo exported", files) as attempt:
        until_ready(attempt)
        warn_all(attempt)
        attempt.wait("completed")
    assert "exported" in attempt.log()


@pytest.mark.parametrize("handler", ["signal.SIG_DFL", "lambda *_: sys.exit(0)", "lambda *_: sys.exit(1)"])
def test_a_script_that_the_warning_ends_is_to_run_again_whatever_its_status(tmp_path, handler):
    script = f"import signal, sys\nsignal.signal(15, {handler})\nprint('ready')\nwhile True: signal.pause()"
    with command_attempt(tmp_path, "python own.py; echo exported", {"own.py": script}) as attempt:
        until_ready(attempt)
        # The shell first, or it would go on before it has heard.
        for process in family(attempt.supervisors[0].pid):
            with suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGTERM)
        attempt.wait("suspended")
    assert "before it had saved" in attempt.exit()["message"]
    assert "exported" not in attempt.log()


LOADER = """
import torch
from tunery import job
loader = torch.utils.data.DataLoader(range(10**6), num_workers=1)
batches = iter(loader)
next(batches)
print("ready")
while not job.should_suspend():
    next(batches)
for _ in range(10):
    next(batches)
with job.checkpoint(1):
    pass
job.suspend()
"""


def test_a_data_loaders_workers_start_below_a_long_scratch_path_and_outlive_the_warning(tmp_path):
    deep = str(tmp_path / ("scratch" * 12))
    with command_attempt(tmp_path, "python loader.py", {"loader.py": LOADER}, scratch_dir=deep) as attempt:
        until_ready(attempt)
        warn_all(attempt)
        attempt.wait("suspended")
    assert attempt.exit()["checkpoint"] == 1, attempt.log()


CHILDREN = """
import multiprocessing, signal, subprocess, sys, time
from tunery import job
for number in signal.SIGTERM, signal.SIGINT:
    child = subprocess.Popen(["sleep", "1000"])
    child.send_signal(number)
    print(child.wait())
with multiprocessing.get_context("fork").Pool(1) as pool:
    pool.apply_async(time.sleep, [1000])
script = "from tunery import job; import time; print(flush=True); time.sleep(1000)"
child = subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE)
child.stdout.readline()
child.terminate()
print(child.wait())
"""


def test_programs_end_one_another_as_on_a_laptop(tmp_path):
    line = "timeout 0.01 sleep 1000; echo $?; yes | head -1; python children.py"
    attempt = command_attempt(tmp_path, line, {"children.py": CHILDREN}).run()
    assert attempt.log().split() == ["124", "y", "-15", "-2", "-15"]


def test_a_kill_of_the_commands_own_group_is_no_warning(tmp_path):
    command_attempt(tmp_path, "sleep 1000 & trap '' TERM; kill 0; exit 4").run("error")


def alive(pids):
    return [pid for pid in pids if any(process.state != "Z" for process in family(pid)[:1])]


def test_nothing_outlives_the_command(tmp_path):
    attempt = command_attempt(tmp_path, "sleep 1000 & echo $!; setsid sleep 1000 & echo $!").run()
    pids = list(map(int, attempt.log().split()))
    assert (len(pids), alive(pids)) == (2, [])


def test_the_shells_children_die_with_a_killed_supervisor(tmp_path):
    with command_attempt(tmp_path, "bash run.sh; true", FILES) as attempt:
        until_ready(attempt)
        pids = [process.pid for process in family(attempt.supervisors[0].pid)]
    wait_for(lambda: not alive(pids))


def test_one_nodes_printing_is_progress_for_all_and_a_silent_script_shows_its_stack_through_its_shells(
    tmp_path,
):
    script = "import time\nfrom tunery import job\nprint('ready')\ndef stuck(): time.sleep(1000)\nstuck()"
    # A shell with an EXIT trap catches USR2, and dies of it.
    line = """
        [ $RANK = 0 ] || exec sleep 1000
        trap 'echo gone' EXIT
        python stuck.py > started &
        until [ -s started ]; do echo waiting; sleep 0.1; done
        for beat in $(seq 30); do echo beat $beat; sleep 0.1; done; wait
    """
    limits = {"start_seconds": 2, "stall_seconds": 2}
    attempt = command_attempt(tmp_path, line, {"stuck.py": script}, watchdog=limits, nodes=2).run("lost")
    assert attempt.exit()["cause"] == "hung"
    assert "beat 30" in attempt.log()
    assert "in stuck" in attempt.log()
    assert "gone" not in attempt.log()
