"""Choosing and starting what a replica computes with. Each engine's libraries are imported only for it."""

import os
import tempfile
from functools import partial
from importlib import import_module
from pathlib import Path

from tunery_runtime import hardware
from tunery_runtime.engine.backend import LanguageBackend
from tunery_runtime.engine.device import exit_if_broken
from tunery_runtime.engine.server import Ending, Server
from tunery_runtime.engine.service import Service
from tunery_runtime.engine.weights import WeightStore
from tunery_runtime.engine.whole import WholeService
from tunery_runtime.task import Task, importing

#: Each engine's module and route.
WHOLE_ENGINES = {
    "classes": ("classify", "/v1/classifications"),
    "images": ("images", "/v1/images/generations"),
}


async def serve(task: Task) -> Ending:
    model_dir = Path(task["model_dir"])
    if task["serves"] in WHOLE_ENGINES:
        module, route = WHOLE_ENGINES[task["serves"]]
        found = hardware.detect()
        with importing():
            kind = import_module(f"tunery_runtime.engine.{module}").Engine
        engine = kind(model_dir, found)
        check_device = partial(exit_if_broken, found.device)
        return await listen(task, WholeService(engine, route, task["max_requests"], check_device))
    # vLLM itself has no nf4, and the built-in engine has the very layers that were trained on.
    if task["vllm"] and not task["quantization"]:
        from tunery_runtime.engine import vllm_process

        return await vllm_process.run(task, partial(serve_text, task))
    from tunery_runtime.engine import builtin

    return await serve_text(task, await builtin.start(model_dir, hardware.detect(), task))


async def serve_text(task: Task, backend: LanguageBackend) -> Ending:
    with importing():
        from tunery_runtime.engine.text.service import TextService

    service = TextService(backend, Path(task["model_dir"]), task["max_requests"])
    if not task["quantization"]:
        await service.check_base()
    return await listen(task, service)


async def listen(task: Task, service: Service) -> Ending:
    with tempfile.TemporaryDirectory(prefix="weights-", ignore_cleanup_errors=True) as folder:
        store = WeightStore(service, Path(folder), task["max_adapters"], task["max_requests"])
        server = Server(service, store, task["secret"])
        return await server.serve(os.environ["TUNERY_NODE_ADDRESS"], task["idle_seconds"])
