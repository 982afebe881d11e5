"""What `tunery` does before it reaches a service."""

import argparse
import json
import os
import subprocess
import sys

import pytest

from harness.ports import free_port
from harness.terminals import SDK, Shell
from tunery import StreamEvent, types
from tunery.cli import chart, command_job, parser, placeholders, terminal
from tunery.cli.progress import Progress


@pytest.fixture
def shell(tmp_path):
    return Shell(tmp_path)


def commands(below=None):
    """Every command that does something."""
    below = below or parser.build()
    groups = [action for action in below._actions if isinstance(action, argparse._SubParsersAction)]
    return [leaf for group in groups for one in group.choices.values() for leaf in commands(one)] or [below]


@pytest.mark.parametrize("words", [["--help"], ["run", "--help"]])
def test_help_imports_nothing_heavy(shell, words):
    def imported(*arguments):
        run = [sys.executable, "-X", "importtime", *arguments]
        lines = subprocess.run(run, env=shell.env, capture_output=True, text=True, check=True).stderr
        return {line.rpartition("|")[2].strip() for line in lines.splitlines()}

    added = imported("-m", "tunery", *words) - imported("-c", "pass")
    assert {name for name in added if name.partition(".")[0] not in sys.stdlib_module_names} == {
        "tunery",
        "tunery.cli",
        "tunery.cli.errors",
        "tunery.cli.flags",
        "tunery.cli.parser",
    }
    assert not added & {"ssl", "json", "subprocess", "dataclasses", "logging", "importlib.metadata"}


def test_every_command_has_help_json_and_a_place_in_the_manual():
    manual = (SDK.parent / "docs/cli.md").read_text()
    for command in commands():
        assert "--json" in command.format_help()
        assert f"`{command.prog.removeprefix('tunery ')}" in manual
        flags = [action.option_strings for action in command._actions if action.option_strings]
        assert [names for names in flags if not any(name in manual for name in names)] == []


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("jbos", "the nearest is `jobs`"),
        ("run --node=2 true", "the nearest is `--nodes`"),
        ("run --nodes 0 true", "'0' is not a whole number above 0"),
        ("run --input data true", "write 'data' as NAME=VALUE"),
        ("run", "Give the command after `--`"),
        ("run --input a= true", "There is no file or folder"),
        ("run cat ${{inputs.a}}", "Add `--input a=SOURCE`"),
        ("run cat ${{input.a}}", "It must begin `inputs.`"),
        ("run --sweep lr=1,2 true", "Put '${{sweep.lr}}' in the command"),
        ("tune . --model m --sweep lr=1,", "needs a list of values"),
        ("tune missing.csv --model m", "no file or folder `missing.csv`"),
        ("tune .", "--model"),
        ("tune -f missing.yaml", "missing.yaml: No such file"),
        ("jobs", "Run `tunery login`"),
    ],
)
def test_a_mistake_gets_one_line(shell, words, said):
    assert said in shell.error(*words.split())


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("command: a\n b: [", "job.yaml, line 2"),
        ("- a", "is not a job"),
        ("command: a\ncompute: 8", "`compute` must be a mapping"),
        ("command: a\nenv: {A: [1]}", "`env.A` must be text"),
        ("training_file: a", "`tunery tune -f`"),
        (b"\xff\x00", "not text"),
    ],
)
def test_so_does_a_bad_job_file(shell, text, said):
    shell.write({"job.yaml": text})
    assert said in shell.error("run", "-f", "job.yaml")


def test_a_home_folder_is_not_uploaded_unasked(shell):
    shell.env["HOME"] = str(shell.folder)
    assert "--no-code" in shell.error("run", "--", "true")
    assert "would upload all of" in shell.error("workspace", "push")


def test_an_error_is_json_too(shell):
    assert shell.json("jobs", "--limit", "x", status=2)["error"]["code"] == "invalid_usage"


def test_a_service_that_is_down_has_its_own_status(shell):
    url = f"http://127.0.0.1:{free_port()}"
    assert f"Cannot reach {url.removeprefix('http://')}" in shell.error(
        "login", url, "--key-stdin", stdin="sk-1", status=4
    )


def test_a_closed_pipe_ends_it_quietly_and_a_full_disk_in_one_line(shell):
    reading, writing = os.pipe()
    os.close(reading)
    with shell.start("completion", "bash", stdout=writing) as process:
        assert (process.communicate()[1], process.returncode) == (b"", 141)
    os.close(writing)
    with open("/dev/full", "w") as full, shell.start("completion", "bash", stdout=full) as process:  # noqa: PTH123
        assert process.communicate()[1] == b"error: No space left on device.\n"
        assert process.returncode == 2


def test_bash_completes_commands_and_flags(shell):
    program = shell.folder / "tunery"
    program.write_text(f'#!/bin/sh\nexec {sys.executable} -m tunery "$@"\n')
    program.chmod(0o755)
    script = """
        PATH=$PWD:$PATH; eval "$(tunery completion bash)"
        for COMP_LINE in "tunery works" "tunery run --gpus-p"; do
            COMP_POINT=${#COMP_LINE}; $(complete -p tunery | sed 's/.*-F //'); echo $COMPREPLY
        done"""
    done = subprocess.run(
        ["bash", "-c", script], cwd=shell.folder, env=shell.env, capture_output=True, text=True
    )
    assert done.stdout.split() == ["workspace", "--gpus-per-node"], done.stderr


def described(*words):
    return command_job.describe(parser.build().parse_args(["run", *words])).body


@pytest.mark.parametrize(
    ("flags", "distribution"),
    [
        ("", None),
        ("--gpus-per-node 1", None),
        ("--gpus-per-node 2", {"type": "pytorch"}),
        ("--nodes 2", {"type": "pytorch"}),
        ("--nodes 2 --no-distribution", None),
        ("--processes-per-node 3", {"type": "pytorch", "processes_per_node": 3}),
    ],
)
def test_several_nodes_or_gpus_get_a_process_for_each_gpu(flags, distribution):
    assert described(*flags.split(), "--", "true").get("distribution") == distribution


def test_the_commands_own_words_are_left_alone():
    assert described("--", "x", "--json", "--", "a b")["command"] == "x --json -- 'a b'"
    assert described("--", "a && b")["command"] == "a && b"


def test_yaml_keeps_text_as_text_and_flags_override_it(tmp_path):
    (tmp_path / "labels.csv").touch()
    (tmp_path / "job.yaml").write_text(
        "command: true\nname: 2024\nenv: {PY: 3.10, FLAG: no, ID: 007, AT: 1:30}\ninputs: {a: labels.csv}\n"
        "compute: {nodes: 2, partition: 1, memory_gb: 8}\ndry_run: true\ndistribution: null"
    )
    body = described("-f", str(tmp_path / "job.yaml"), "--memory-gb", "16", "-e", "ID=8")
    assert body["env"] == {"PY": "3.10", "FLAG": "no", "ID": "8", "AT": "1:30"}
    assert body["compute"] == {"nodes": 2, "partition": "1", "memory_gb": 16}
    assert (body["command"], body["name"], body["dry_run"], body["distribution"]) == (
        "true",
        "2024",
        True,
        None,
    )
    assert body["inputs"] == {"a": {"file": tmp_path / "labels.csv"}}


@pytest.mark.parametrize("form", ["@", "'@'", '"@"', '"$(printf %s @)"', '"$( (printf %s "@") )"', "''@\"\""])
def test_a_value_reaches_the_command_whole(form):
    value = "a 'b' \"c\" $d `e` \\f (g"
    command = "# It's a comment.\n: ' #' a#b; printf %s \\' " + form.replace("@", "${{sweep.x}}")
    filled = placeholders.fill_command(command, {"sweep.x": value})
    assert subprocess.check_output(["bash", "-c", filled], text=True) == f"'{value}"


def test_no_control_character_survives_cleaning():
    every = "".join(map(chr, [*range(0xA0), 0x2028, 0x202E, 0x2066]))
    assert terminal.clean(every).isprintable()
    assert terminal.clean("naïve 模型 \x1b[2J") == "naïve 模型 \\x1b[2J"


@pytest.mark.parametrize("values", [[3, 2, 1], [1, 1], [1e308, -1e308], [5e-324, 0], range(5000)])
@pytest.mark.parametrize("unicode", [True, False])
def test_any_curve_fits_its_frame(values, unicode):
    lines = chart.draw(list(enumerate(values)), 50, 4, unicode)
    assert len(lines) == 5 and max(map(len, lines)) == 50
    assert json.dumps(lines, ensure_ascii=False).isascii() != unicode


def test_a_falling_curve_falls():
    top, _, bottom, steps = chart.draw([(1, 2.0), (10, 0.5)], 20, 3, unicode=False)
    assert (top.strip(), bottom.strip(), steps.strip()) == ("2 |***", "0.5 |      ***", "step 1 10")


def point(kind, data, attempt=2, **more):
    return StreamEvent(kind, types.MetricPoint({"data": data, "attempt": attempt, **more}), None)


def test_the_eta_goes_by_the_pace_of_the_current_attempt():
    progress = Progress(fine_tune=True)
    for attempt, step, time in ((2, 1, 0), (2, 2, 1), (3, 3, 5000), (3, 4, 5010)):
        progress.add(point("metrics", {"train_loss": step, "total_steps": 10}, attempt, step=step, time=time))
    assert progress.position(running=True) == "step 4/10  40%  ETA 1m 00s"
    progress.add(StreamEvent("rewind", types.MetricPoint({"step": 2}), None))
    assert (progress.position(running=True), progress.values()) == ("step 2/10  20%", "loss 2")


def test_gpu_use_is_that_of_each_nodes_newest_sample():
    def sample(node, busy, gigabytes, attempt=2):
        gpu = {"utilization_percent": busy, "memory_bytes": gigabytes * 1e9, "memory_total_bytes": 40e9}
        progress.add(point("system", {"gpus": [gpu]}, attempt, node=node))
        return progress.gpu_use()

    progress = Progress(fine_tune=True)
    sample(0, 0, 1)
    sample(1, 90, 29)
    assert sample(0, 98, 20) == "2 GPUs 94% busy, 29 GB of 40 GB"
    assert sample(0, None, 5, attempt=3) == "1 GPU 5 GB of 40 GB"
