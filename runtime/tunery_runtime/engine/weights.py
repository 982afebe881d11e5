"""Tuned weights: received file by file, verified, loaded, and dropped when least recently used."""

import asyncio
import re
import shutil
import tempfile
import uuid
from collections import OrderedDict
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from tunery import job
from tunery_runtime.chat import ChatFormat
from tunery_runtime.engine.adapters import AdaptedModel, Adapter
from tunery_runtime.engine.errors import ApiError
from tunery_runtime.task import InputError

KEY = re.compile(r"[0-9a-fA-F]{64}")
PATH = re.compile(r"(\w[\w.-]{0,127}/){0,4}\w[\w.-]{0,127}", re.ASCII)


class Weights(NamedTuple):
    chat: ChatFormat
    adapter: Adapter


class WeightStore:
    """Used from the event loop alone. A request keeps its weights alive even if they are evicted."""

    def __init__(self, model: AdaptedModel, folder: Path, capacity: int) -> None:
        self._model = model
        self._folder = folder
        self._capacity = capacity
        self._loaded: OrderedDict[str, Weights] = OrderedDict()
        self._loading = asyncio.Lock()
        # A tokenizer outweighs most adapters, and those of one base usually have the same one.
        self._formats: WeakValueDictionary[frozenset[tuple[str, str]], ChatFormat] = WeakValueDictionary()

    def get(self, key: str) -> Weights:
        if _checked_key(key) not in self._loaded:
            raise ApiError(424, f"The weights {key} are not loaded.", code="weights_not_loaded")
        self._loaded.move_to_end(key)
        return self._loaded[key]

    async def receive(self, key: str, path: str, body: AsyncIterator[bytes]) -> None:
        target = self._folder / _checked_key(key) / _checked_path(path)
        draft = self._folder / f"draft-{uuid.uuid4().hex}"
        try:
            with draft.open("wb") as file:
                async for block in body:
                    file.write(block)
            if key not in self._loaded:
                target.parent.mkdir(parents=True, exist_ok=True)
                draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)

    async def load(self, key: str, files: Any) -> None:
        uploads = self._folder / _checked_key(key)
        if not (isinstance(files, list) and files and all(isinstance(file, dict) for file in files)):
            raise ApiError(400, "'files' must list each file's path, bytes and sha256.", param="files")
        expected = {_checked_path(file.get("path")): file for file in files}
        async with self._loading:
            if key not in self._loaded:
                self._loaded[key] = await asyncio.to_thread(self._read, uploads, expected)
                shutil.rmtree(uploads, ignore_errors=True)
            self._loaded.move_to_end(key)
            if len(self._loaded) > self._capacity:
                self._loaded.popitem(last=False)

    def _read(self, uploads: Path, expected: dict[str, dict[str, Any]]) -> Weights:
        # Links in a folder of its own hold exactly the listed files, whatever is uploaded meanwhile.
        with tempfile.TemporaryDirectory(dir=self._folder) as private:
            folder = Path(private)
            for path, file in expected.items():
                if not (uploads / path).is_file():
                    raise ApiError(424, f"{path} has not been uploaded.", code="weights_not_uploaded")
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                (folder / path).hardlink_to(uploads / path)
                if not job.describe_file(folder, path).items() <= file.items():
                    raise ApiError(400, f"{path} has another size or SHA-256.", code="checksum_mismatch")
            try:
                return Weights(
                    adapter=self._model.read_adapter(folder), chat=self._chat_format(folder, expected)
                )
            except InputError as error:
                raise ApiError(400, str(error), code="invalid_weights") from error

    def _chat_format(self, folder: Path, files: dict[str, dict[str, Any]]) -> ChatFormat:
        identity = frozenset((p, file["sha256"]) for p, file in files.items() if not p.startswith("adapter_"))
        chat = self._formats.get(identity) or ChatFormat.load(folder)
        if not chat.has_own_template:
            raise InputError("The weights come without the chat template that they were trained with.")
        self._formats[identity] = chat
        return chat


def _checked_key(key: str) -> str:
    if not KEY.fullmatch(key):
        raise ApiError(400, "A weights key is 64 hexadecimal digits.")
    return key


def _checked_path(path: object) -> str:
    if not (isinstance(path, str) and PATH.fullmatch(path)):
        raise ApiError(400, f"{path!r} is not a plain relative path.")
    return path
