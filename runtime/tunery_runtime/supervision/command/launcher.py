"""Stands in for torchrun and its kin on a rank: `python launcher.py NAME ARGUMENTS`.

It runs on the job's own Python, and replaces itself with the script that the launcher would have started.
"""

from __future__ import annotations

import os
import sys
from importlib import import_module
from pathlib import Path
from typing import NoReturn

# All of torchrun's other options take a value.
SWITCHES = (
    "-m",
    "--module",
    "--no-python",
    "--run-path",
    "--standalone",
    "--use-env",
    "--virtual-local-rank",
)
# Where a rank is and what it may use was settled by the job.
SETTLED = ("MASTER_ADDR", "MASTER_PORT", "OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES", "ACCELERATE_USE_CPU")


def torchrun(name: str, arguments: list[str]) -> NoReturn:
    switches = set()
    while arguments and arguments[0].startswith("-"):
        option, has_value, _ = arguments.pop(0).replace("_", "-").partition("=")
        if option == "--":
            break
        if option in SWITCHES:
            switches.add(option)
        elif not has_value and not (option[1] != "-" and len(option) > 2):
            del arguments[:1]
    if not arguments:
        sys.exit(f"{name} was given no script to run.")
    if name == "torch.distributed.launch" and "--use-env" not in switches:
        # Scripts know the spelling of the torch that they were written for, which changed with 2.0.
        old = import_module("importlib.metadata").version("torch").startswith("1.")
        arguments.insert(1, f"--local{'_' if old else '-'}rank={os.environ['LOCAL_RANK']}")
    become(name, arguments, module=bool(switches & {"-m", "--module"}), python="--no-python" not in switches)


def accelerate(arguments: list[str]) -> NoReturn:
    """accelerate itself turns its options and its config file into variables."""
    launch, prepare = import_module("accelerate.commands.launch"), import_module("accelerate.utils.launch")
    options = launch.launch_command_parser().parse_args(arguments)
    options.multi_gpu, options.num_machines, options.machine_rank = False, 1, 0
    options.num_processes, options.main_process_port, options.gpu_ids = 1, 0, "all"
    # It would list the defaults that it assumes, on every rank.
    launch.logger.disabled = True
    options, defaults, precision_from_file = launch._validate_launch_command(options)
    if options.use_deepspeed:
        fields = [*(defaults.deepspeed_config if defaults else ())]
        fields += ["mixed_precision"] if precision_from_file else []
        options.deepspeed_fields_from_accelerate_config = ",".join(fields)
        env = prepare.prepare_deepspeed_cmd_env(options)[1]
    else:
        env = prepare.prepare_multi_gpu_env(options)
    os.environ.update({name: value for name, value in env.items() if name not in SETTLED})
    if options.cpu or options.use_cpu:
        os.environ["ACCELERATE_USE_CPU"] = "true"
    script = [options.training_script, *options.training_script_args]
    become("accelerate launch", script, module=options.module, python=not options.no_python)


def become(name: str, script: list[str], module: bool, python: bool) -> NoReturn:
    if os.environ["RANK"] == "0":
        count, here = os.environ["WORLD_SIZE"], os.environ["LOCAL_WORLD_SIZE"]
        print(
            f"[supervisor] {name} starts no processes here: the job has {count}, {here} on each node.",
            file=sys.stderr,
            flush=True,
        )
    interpreter = [sys.executable, "-u", *(["-m"] if module else [])] if python else []
    command = [*interpreter, *script]
    try:
        os.execvp(command[0], command)
    except OSError as error:
        sys.exit(f"{name} cannot run {command[0]}: {error.strerror}.")


def main(name: str, arguments: list[str]) -> NoReturn:
    if name == "deepspeed":
        sys.exit(
            "The job has already started one process for each rank. "
            "Replace `deepspeed` and its own options by `python`; the script can still use DeepSpeed."
        )
    if not name.startswith("accelerate"):
        torchrun(name, arguments)
    try:
        import_module("accelerate")
    except ImportError as error:
        sys.exit(f"accelerate cannot be imported ({error}); add it to the job's environment.")
    if name == "accelerate-launch":
        accelerate(arguments)
    if arguments[:1] == ["launch"]:
        accelerate(arguments[1:])
    os.execv(sys.executable, [sys.executable, "-m", "accelerate.commands.accelerate_cli", *arguments])


if __name__ == "__main__":
    # Python put this folder on the path, where its modules could hide the job's.
    sys.path[:] = [entry for entry in sys.path if Path(entry) != Path(__file__).resolve().parent]
    main(sys.argv[1], sys.argv[2:])
