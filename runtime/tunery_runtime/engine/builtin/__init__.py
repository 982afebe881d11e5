"""The built-in language engine: continuous batching, in which different adapters share a forward pass."""

from pathlib import Path
from typing import TYPE_CHECKING

from tunery_runtime.engine.backend import LanguageBackend
from tunery_runtime.task import Task, importing

if TYPE_CHECKING:
    from tunery_runtime.hardware import Hardware


async def start(model_dir: Path, hardware: "Hardware", task: Task) -> LanguageBackend:
    # Imported late, so that `adapters` can be used without the rest.
    with importing():
        from tunery_runtime.engine.builtin.backend import Backend

    return await Backend.start(model_dir, hardware, task["quantization"])
