"""The flags of the commands that start jobs. Each one's `dest` is the field that it sets."""

from __future__ import annotations

import math
from argparse import REMAINDER, ArgumentParser, ArgumentTypeError

COMPUTE = (
    "cluster",
    "nodes",
    "gpus_per_node",
    "gpu_type",
    "partition",
    "cpus_per_node",
    "memory_gb",
    "time_limit_minutes",
    "priority",
)
MAPPING = (
    "layout",
    "folder",
    "sheet",
    "records",
    "format",
    "header",
    "delimiter",
    "encoding",
    "file_pattern",
)
HYPERPARAMETERS = ("n_epochs", "batch_size", "learning_rate", "max_steps", "max_length")
METHODS = {
    "chat": "supervised",
    "sharegpt": "supervised",
    "alpaca": "supervised",
    "prompt_completion": "supervised",
    "preference": "dpo",
    "text": "pretraining",
    "labelled_text": "text_classification",
    "labelled_images": "image_classification",
    "captioned_images": "text_to_image",
}


def pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise ArgumentTypeError(f"write {text!r} as NAME=VALUE")
    return name, value


def secret(text: str) -> tuple[str, str]:
    return pair(text) if "=" in text else (text, text)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def amount(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise ArgumentTypeError(f"{text!r} is not a number of 0 or more")


def add_compute(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("compute").add_argument
    add("--cluster", metavar="NAME", help="default: the project's")
    add("--nodes", type=positive, metavar="N")
    add("--gpus-per-node", type=int, metavar="N", help="0 runs on CPUs")
    add("--gpu-type", metavar="TYPE")
    add("--partition", metavar="NAME")
    add("--cpus-per-node", type=positive, metavar="N")
    add("--memory-gb", type=positive, metavar="N", help="for each node")
    add("--time-limit-minutes", type=positive, metavar="N", help="for each attempt")
    add("--priority", choices=("low", "normal", "high", "urgent"))


def add_mapping(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("how to read the data, where the report asks").add_argument
    add("--column", type=pair, action="append", metavar="FIELD=COLUMN", help="such as prompt=question")
    add("--layout", choices=tuple(METHODS), metavar="LAYOUT", help=", ".join(METHODS))
    add("--folder", metavar="NAME", help="a folder or file of an archive, or a split")
    add("--sheet", metavar="NAME", help="a workbook's sheet")
    add("--records", metavar="KEY", help="the list of records in a JSON object")
    add("--format", choices=("json", "table", "text"))
    add("--header", action="store_const", const=True, help="the table has a header row")
    add("--no-header", action="store_const", const=False, dest="header", help="it has none")
    add("--delimiter", metavar="CHARACTER")
    add("--encoding", metavar="NAME", help="such as windows-1251")
    add("--file-pattern", metavar="PATTERN", help="where a path holds its label, such as '{label}_*'")


def add_ranking(parser: ArgumentParser) -> None:
    parser.add_argument("--rank-by", metavar="METRIC", help="a metric, METRIC:min, METRIC:max or auto")


def _add_job(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("-f", "--file", metavar="JOB.yaml", help="the job as YAML; flags override it")
    add("--name")
    add("--experiment", metavar="NAME", help="a name that groups jobs")
    add("--metadata", type=pair, action="append", metavar="KEY=VALUE")
    add("-d", "--detach", action="store_true", help="print the job's id and return")
    add("--dry-run", action="store_const", const=True, help="prepare and check, but hold no GPU")
    add("--sweep", type=pair, action="append", metavar="KEY=A,B", help="a job for each; repeat for a grid")
    add_ranking(parser)


def add_tune(parser: ArgumentParser) -> None:
    parser.add_argument("training_file", nargs="?", metavar="DATA", help="a file, a folder or a file's id")
    parser.add_argument("-m", "--model", help="a base model or an earlier result")
    _add_job(parser)
    add = parser.add_argument_group("training").add_argument
    add("--validation", dest="validation_file", metavar="DATA")
    methods = tuple(dict.fromkeys(METHODS.values()))
    add("--method", choices=methods, metavar="METHOD", help="default: what suits the data")
    add("--epochs", dest="n_epochs", type=positive, metavar="N")
    add("--batch-size", type=positive, metavar="N", help="examples a step, over all GPUs")
    add("--learning-rate", type=amount, metavar="RATE")
    add("--max-steps", type=int, metavar="N", help="0 only evaluates")
    add("--max-length", type=positive, metavar="TOKENS")
    add("--lora-rank", type=positive, metavar="N")
    add("--full", action="store_true", help="train all weights, without LoRA")
    add("--set", type=pair, action="append", metavar="KEY=VALUE", help="any hyperparameter: lora.alpha=32")
    add("--seed", type=int, metavar="N")
    add("--suffix", metavar="WORD", help="part of the tuned model's name")
    add(
        "--sample-prompt",
        dest="sample_prompts",
        action="append",
        metavar="TEXT",
        help="asked before and after",
    )
    add("--merge-weights", action="store_const", const=True, help="also leave base and adapter as one model")
    add("--skip-invalid-records", action="store_const", const=True, help="train on the valid ones")
    add("--no-hold-out", dest="hold_out", action="store_const", const=False, help="train on every record")
    add_compute(parser)
    add_mapping(parser)


def add_run(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s [flags] -- COMMAND..."
    parser.add_argument("words", nargs=REMAINDER, metavar="COMMAND", help="several words, or one shell line")
    _add_job(parser)

    add = parser.add_argument_group(
        "inputs and outputs: '${{inputs.NAME}}', '${{outputs.NAME}}'"
    ).add_argument
    sources = "a local path, file-ID, job-ID[/OUTPUT], model:NAME or folder:/PATH on the cluster"
    add("--input", type=pair, action="append", metavar="NAME=SOURCE", help=sources)
    add("--unpack", type=pair, action="append", metavar="NAME=ARCHIVE", help="an input that is unpacked")
    add("--output", action="append", metavar="NAME", help="a folder to keep, beside ./outputs")
    add("-e", "--env", type=pair, action="append", metavar="VARIABLE=VALUE")
    add("--secret", type=secret, action="append", metavar="VARIABLE[=SECRET]", help="a project's secret")

    add = parser.add_argument_group("code and environment").add_argument
    add("--code", metavar="SOURCE", help="a folder, an archive or an id; default: this folder")
    add("--no-code", action="store_true", help="send no code")
    add("--workspace", metavar="NAME", help="default: the folder's name")
    add(
        "--environment", metavar="SOURCE", help="a name, or requirements.txt, pyproject.toml, environment.yml"
    )
    add_environment(parser)

    add = parser.add_argument_group("processes").add_argument
    add(
        "--processes-per-node", type=positive, metavar="N", help="as torchrun does; default: one for each GPU"
    )
    add("--no-distribution", action="store_true", help="one process a node, for your own launcher")
    add("--stall-minutes", type=positive, metavar="N", help="retry after so long without a sign of life")
    add_compute(parser)

    add = parser.add_argument_group("rehearsing on this machine").add_argument
    add("--local", action="store_true", help="run here, with no server")
    add("--suspend-seconds", type=amount, metavar="S", help="ask the script to suspend then, and restart it")
    add("--life-state", type=int, metavar="N", help="what job.life_state() gives on the first start")
    add("--grace-seconds", type=amount, metavar="S", help="how long it has to suspend; default: 180")


def add_environment(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("a new environment").add_argument
    add("--python", metavar="VERSION", help="with requirements.txt or pyproject.toml")
    add("--with", dest="packages", action="append", metavar="PACKAGE", help="added to the built-in runtime")
