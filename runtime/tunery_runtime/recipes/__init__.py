"""The training methods.

Each is a package with two modules: `data.prepare`, which runs without torch, and `recipe.load`,
which gives the training loop a `Recipe`.
"""

from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from tunery_runtime.task import InputError, Task

if TYPE_CHECKING:
    from tunery_runtime.hardware import Hardware
    from tunery_runtime.recipes.interface import Recipe

METHODS = ("supervised",)


def prepare(task: Task, outputs: Path) -> dict[str, Any]:
    """Write what training will read into `outputs`, and return the preflight."""
    preflight: dict[str, Any] = _module(task, "data").prepare(task, outputs)
    return preflight


def load(task: Task, hardware: "Hardware") -> "Recipe":
    recipe: Recipe = _module(task, "recipe").load(task, hardware)
    return recipe


def _module(task: Task, name: str) -> ModuleType:
    if task["method"] not in METHODS:
        raise InputError(f"There is no method {task['method']!r}; use one of: {', '.join(METHODS)}.")
    return import_module(f"{__name__}.{task['method']}.{name}")
