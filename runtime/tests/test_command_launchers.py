"""With `distribution`, the ranks are there already, so a launcher in the command must start none."""

import json

import pytest

from commands import command_attempt

SHOW = "import json, os, sys\nprint(json.dumps([os.environ['RANK'], *sys.argv[1:]]))"


@pytest.mark.parametrize(
    ("launcher", "added"),
    [
        ("torchrun --standalone --nproc_per_node 8 --nnodes=1 -r3 show.py", []),
        ("cd . && A=b torchrun --nproc-per-node=gpu -m show", []),
        ("torchrun --no-python python show.py", []),
        ("python3 -m torch.distributed.run --master_port 29500 show.py", []),
        ("python -m torch.distributed.launch --nproc_per_node=4 show.py", ["--local-rank={}"]),
    ],
)
def test_torchrun_runs_its_script_once_on_each_rank(tmp_path, launcher, added):
    line = f"{launcher} -m 'a b' --nnodes 3"
    attempt = command_attempt(tmp_path, line, {"show.py": SHOW}, distributed=True, processes_per_node=2).run()
    lines = [line.partition("] ")[2] for line in attempt.log().splitlines()]
    [note] = [line for line in lines if line.startswith("[supervisor]")]
    assert "starts no processes here: the job has 2" in note
    assert sorted(json.loads(line) for line in lines if line != note) == [
        [rank, *(word.format(rank) for word in added), "-m", "a b", "--nnodes", "3"] for rank in "01"
    ]


@pytest.mark.parametrize(
    ("line", "remedy"),
    [
        (
            "true; python -m torch.distributed.run --standalone show.py",
            "Begin the command with plain torchrun",
        ),
        ("deepspeed --num_gpus 2 show.py", "Replace `deepspeed` and its own options by `python`"),
    ],
)
def test_a_launcher_that_cannot_be_stood_in_for_is_refused(tmp_path, line, remedy):
    attempt = command_attempt(tmp_path, line, {"show.py": SHOW}, distributed=True).run("error")
    assert remedy in attempt.exit()["message"]
    assert '["0"]' not in attempt.log()


ACCELERATED = """
import sys, torch
from accelerate import Accelerator
accelerator = Accelerator()
ranks = accelerator.gather(torch.tensor([accelerator.process_index])).tolist()
print("sees", ranks, accelerator.mixed_precision, sys.argv[1:])
accelerator.end_training()
"""
LAPTOP_CONFIG = """
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: bf16
num_machines: 1
num_processes: 8
gpu_ids: 0,1,2,3,4,5,6,7
use_cpu: false
"""


def test_accelerate_launch_keeps_its_config_and_spans_the_nodes_on_cpu(tmp_path):
    files = {"train.py": ACCELERATED, "laptop.yaml": LAPTOP_CONFIG}
    line = "accelerate launch --config_file laptop.yaml --main_process_port 29500 train.py --cpu"
    attempt = command_attempt(tmp_path, line, files, distributed=True, nodes=2).run()
    for node in 0, 1:
        assert attempt.log(node).count("sees [0, 1] bf16 ['--cpu']") == 1, attempt.log(node)
