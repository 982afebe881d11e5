import asyncio
import os
import tempfile
from pathlib import Path

from tunery import job
from tunery_runtime import base_model, hardware
from tunery_runtime.chat import ChatFormat
from tunery_runtime.engine.adapters import AdaptedModel
from tunery_runtime.engine.generation import Generator
from tunery_runtime.engine.server import Server
from tunery_runtime.engine.weights import Weights, WeightStore
from tunery_runtime.task import Task, run

MAX_ADAPTERS = 16
MAX_REQUESTS = 64


def main(task: Task) -> None:
    folder = Path(task["model_dir"])
    model = AdaptedModel(base_model.load_causal_lm(folder, hardware.detect()))
    base = Weights(ChatFormat.load(folder), adapter={})
    store = WeightStore(model, Path(tempfile.mkdtemp()), task.get("max_adapters") or MAX_ADAPTERS)
    generator = Generator(model, task.get("max_requests") or MAX_REQUESTS)
    server = Server(generator, store, base, task["secret"])
    if asyncio.run(server.serve(os.environ["TUNERY_NODE_ADDRESS"], task["idle_seconds"])) == "suspended":
        job.suspend()


run(main)
