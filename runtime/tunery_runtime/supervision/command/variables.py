"""The variables of a user's command."""

from __future__ import annotations

import json
import os
import shlex
from pathlib import Path
from typing import Any

from tunery_runtime.supervision.shared_files import patiently

TORCHRUN = (
    "RANK",
    "WORLD_SIZE",
    "LOCAL_RANK",
    "LOCAL_WORLD_SIZE",
    "GROUP_RANK",
    "GROUP_WORLD_SIZE",
    "MASTER_ADDR",
    "MASTER_PORT",
)
FOR_TUNERY_JOB = ("TUNERY_RUN_FOLDER", "TUNERY_NODE_FOLDER", "TUNERY_RESUME_DIR")
# These count supervisors. Lightning, timm and many scripts would take them for ranks.
SLURM_TASKS = ("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NTASKS", "SLURM_NPROCS", "SLURM_NTASKS_PER_NODE")
LAUNCHERS = (
    "torchrun",
    "torch.distributed.run",
    "torch.distributed.launch",
    "accelerate",
    "accelerate-launch",
    "deepspeed",
)
# A torchrun that is reached past its stand-in reads this as a number, and so stops and quotes it.
NO_SECOND_LAUNCHER = (
    "Tunery has already started one process for each rank. Begin the command with plain torchrun or "
    "python, or leave distribution out"
)


def for_command(
    spec: dict[str, Any], environments: list[dict[str, str]], secrets: dict[str, str], node_folder: Path
) -> list[dict[str, str]]:
    """Each rank's variables, from those that a built-in task would get."""
    task = spec["task"]
    built = _built_environment(spec)
    alone = not task["distributed"] and spec["nodes"] == 1
    unwanted = {"TUNERY_LIFE_STATE", *(TORCHRUN if alone else ())}
    unwanted.update(SLURM_TASKS if alone or task["distributed"] else ())
    first = [_write_launchers(node_folder, spec["python"])] if task["distributed"] else []

    def adapt(given: dict[str, str]) -> dict[str, str]:
        base = {name: value for name, value in given.items() if name not in unwanted}
        env = {**base, **_as_under_torchrun(spec, given), **built["env"], **task["env"], **secrets}
        env.update({name: base[name] for name in TORCHRUN + FOR_TUNERY_JOB if name in base})
        _join(env, "PYTHONPATH", base, built["env"], task["env"])
        _join(env, "LD_LIBRARY_PATH", task["env"], built["env"], base)
        env.update(
            PATH=os.pathsep.join([*first, *built["path"], env.get("PATH") or os.defpath]),
            PWD=task["working_dir"],
            TUNERY_OUTPUTS_DIR=str(Path(task["working_dir"]) / "outputs"),
            TUNERY_SUPERVISOR_PID=str(os.getpid()),
            TUNERY_SECRET_VARIABLES=",".join(secrets),
        )
        if spec["gpus_per_node"] == 0:
            env["CUDA_VISIBLE_DEVICES"] = ""
        return env

    return [adapt(given) for given in environments]


def _join(env: dict[str, str], name: str, *sources: dict[str, str]) -> None:
    if parts := [source[name] for source in sources if source.get(name)]:
        env[name] = os.pathsep.join(parts)


def _built_environment(spec: dict[str, Any]) -> dict[str, Any]:
    folder, python = spec["task"]["environment_dir"], Path(spec["python"])
    if folder and (Path(folder) / "environment.json").exists():
        return dict(json.loads(patiently((Path(folder) / "environment.json").read_bytes)))
    return {"path": [str(python.parent)] if python.is_absolute() else [], "env": {}}


def _as_under_torchrun(spec: dict[str, Any], given: dict[str, str]) -> dict[str, str]:
    if not spec["task"]["distributed"]:
        return {}
    env = {
        "ROLE_NAME": "default",
        "ROLE_RANK": given["RANK"],
        "ROLE_WORLD_SIZE": given["WORLD_SIZE"],
        "TORCHELASTIC_RUN_ID": Path(given["TUNERY_RUN_FOLDER"]).name,
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": given.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1"),
        "PET_MAX_RESTARTS": NO_SECOND_LAUNCHER,
        "PET_MONITOR_INTERVAL": NO_SECOND_LAUNCHER,
    }
    if spec["gpus_per_node"] == 0:
        # Without this, accelerate and the Trainer train alone on each rank, and say nothing.
        env["ACCELERATE_USE_CPU"] = "true"
    return env


def _write_launchers(node_folder: Path, python: str) -> str:
    """A folder of stand-ins that run their script in place, since the ranks are already there."""
    folder = node_folder / "launchers"
    folder.mkdir()
    for name in LAUNCHERS:
        words = [python, str(Path(__file__).with_name("launcher.py")), name]
        (folder / name).write_text(f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n', encoding="utf-8")
        (folder / name).chmod(0o755)
    return str(folder)
