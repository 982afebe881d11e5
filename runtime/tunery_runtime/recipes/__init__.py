"""The training methods.

Each is a package with two modules: `data.prepare`, which runs on a CPU before training, and `recipe.load`,
which gives the training loop a `Recipe`.
"""

import os
import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from tunery_runtime.task import InputError, Task, importing

if TYPE_CHECKING:
    from tunery_runtime.hardware import Hardware
    from tunery_runtime.recipes.interface import Recipe

METHODS = ("supervised", "dpo", "pretraining", "text_classification", "image_classification", "text_to_image")
PREPARED_WITH_TORCH = ("image_classification", "text_to_image")


def prepare(task: Task, folder: Path) -> dict[str, Any]:
    """Write what training will read into `folder`, and return a report on it."""
    if task["method"] not in PREPARED_WITH_TORCH:
        # transformers imports torch if it can, which takes seconds and is of no use here.
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
        os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"
    report: dict[str, Any] = _module(task, "data").prepare(task, folder)
    return report


def load(task: Task, hardware: "Hardware") -> "Recipe":
    recipe: Recipe = _module(task, "recipe").load(task, hardware)
    return recipe


def _module(task: Task, name: str) -> ModuleType:
    if task["method"] not in METHODS:
        raise InputError(f"There is no method {task['method']!r}; use one of: {', '.join(METHODS)}.")
    with importing():
        return import_module(f"{__name__}.{task['method']}.{name}")
