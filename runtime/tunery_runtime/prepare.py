"""The `prepare` task: tokenize a job's records and write its preflight, before any GPU is held."""

import json
import os
import sys

from tunery import job
from tunery_runtime import recipes
from tunery_runtime.task import Task, run


def main(task: Task) -> None:
    # transformers imports torch if it can, which takes seconds and is of no use here.
    sys.modules["torch"] = None  # type: ignore[assignment]
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"
    outputs = job.outputs_dir()
    preflight = recipes.prepare(task, outputs)
    draft = outputs / "preflight.draft"
    draft.write_text(json.dumps(preflight))
    draft.replace(outputs / "preflight.json")


if __name__ == "__main__":
    run(main)
