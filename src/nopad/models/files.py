"""A published model's files, in a folder or on the Hugging Face Hub: only JSON, text and arrays."""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any, NoReturn

import numpy as np

from nopad.tensors.arrays import HostArray
from nopad.tensors.errors import FormatError
from nopad.tensors.text import FilePath, read_json

_REQUIRED: Any = object()
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_FLOATS = ("F16", "BF16", "F32", "F64")
_OLD_NAMES = {"gamma": "weight", "beta": "bias"}  # in the norms of the first BERT models


class Files:
    """From the hub, each file is fetched when it is first needed, all from one revision."""

    def __init__(self, name_or_folder: FilePath) -> None:
        self.name = os.fspath(name_or_folder)
        self._folder = Path(self.name).expanduser()
        self._listing: set[str] | None = None
        if self._folder.is_dir():
            return
        is_name = isinstance(name_or_folder, str) and _HUB_NAME.fullmatch(name_or_folder)
        if not is_name or self._folder.exists():
            raise FileNotFoundError(
                f"{self.name} is neither a folder nor a name such as "
                "'sentence-transformers/all-MiniLM-L6-v2'. Give the folder that holds config.json."
            )
        with self._asking_the_hub() as hub:
            wanted = ["config.json", "modules.json"]
            folder = hub.snapshot_download(self.name, allow_patterns=wanted, tqdm_class=_no_bar())
            self._folder = Path(folder)
            # A file that the cache lacks may still exist, and change the results.
            listed = hub.get_cached_repo_tree(self.name, revision=self._folder.name)
            self._listing = {file.path for file in listed}

    def find(self, name: str) -> Path | None:
        relative = PurePosixPath(name)
        if relative.is_absolute() or ".." in relative.parts:
            self.refuse(f"it points to {name}, which is outside its folder.")
        if (self._folder / relative).is_file():
            return self._folder / relative
        if self._listing is None or str(relative) not in self._listing:
            return None
        with self._asking_the_hub() as hub:
            return Path(hub.hf_hub_download(self.name, str(relative), revision=self._folder.name))

    @contextmanager
    def _asking_the_hub(self) -> Iterator[Any]:
        import huggingface_hub

        try:
            yield huggingface_hub
        except (OSError, huggingface_hub.errors.CachedRepoTreeNotFoundError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise OSError(
                f"{self.name} is no folder, and could not be fetched from the Hugging Face Hub. "
                f"Check the name and the connection, or give a folder. ({cause})"
            ) from error

    def settings(self, name: str, *, required: bool = False) -> "Settings":
        path = self.find(name)
        if path is None and required:
            self.refuse(f"it has no {PurePosixPath(name)}.")
        return Settings(self, name.removeprefix("./"), {} if path is None else read_json(path))

    def refuse(self, cause: str) -> NoReturn:
        raise FormatError(f"cannot load {self.name}: {cause}")


def _no_bar() -> type:
    """For two small files, which are mostly in the cache."""
    from tqdm import tqdm

    class NoBar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})

    return NoBar


class Settings:
    """A JSON object. Null counts as absent."""

    def __init__(self, files: Files, name: str, values: Any) -> None:
        if not isinstance(values, dict):
            files.refuse(f"{name} holds a {type(values).__name__}, where an object must be.")
        self.files, self.name = files, name
        self.values = {key: value for key, value in values.items() if value is not None}
        self.nulls = values.keys() - self.values.keys()

    def get(self, key: str, kind: Any, default: Any = _REQUIRED) -> Any:
        if key not in self.values and default is _REQUIRED:
            self.files.refuse(f"{self.name} lacks {key!r}.")
        if key in self.values and not isinstance(self.values[key], kind):
            self.refuse(key, f"a value of type {getattr(kind, '__name__', kind)}")
        return self.values.get(key, default)

    def size(self, key: str, default: Any = _REQUIRED) -> Any:
        if self.get(key, int, default) is not None and self.values.get(key, 1) < 1:
            self.refuse(key, "a number above 0")
        return self.values.get(key, default)

    def choice(self, key: str, choices: Collection[Any], default: Any = _REQUIRED) -> Any:
        if (value := self.get(key, object, default)) not in list(choices):
            self.refuse(key, " or ".join(map(repr, choices)))
        return value

    def forbid(self, *keys: str) -> None:
        for key in filter(self.values.get, keys):
            self.refuse(key, "models without it")

    def part(self, key: str) -> "Settings":
        return Settings(self.files, f"{key!r} in {self.name}", self.values.get(key, {}))

    def refuse(self, key: str, expected: str) -> NoReturn:
        given = f"{self.values.get(key)!r:.80}"
        self.files.refuse(f"{self.name} sets {key} to {given}, but nopad reads only {expected}.")


class Weights:
    """The arrays of one safetensors file or of its shards. Each is read when it is asked for."""

    def __init__(self, files: Files, folder: str, prefix: str = "") -> None:
        """`prefix` begins the names of the base model, in a file that also has a head."""
        import ml_dtypes  # noqa: F401 (it teaches NumPy bfloat16)

        self.files, self._places = files, {}
        for path in self._paths(folder):
            with self._open(path) as file:
                for key in file.keys():  # noqa: SIM118
                    stem, dot, last = key.removeprefix(prefix).rpartition(".")
                    self._places[stem + dot + _OLD_NAMES.get(last, last)] = path, key
        self.unread = set(self._places)

    def _paths(self, folder: str) -> list[Path]:
        files = self.files
        if whole := files.find(f"{folder}/model.safetensors"):
            return [whole]
        shards = files.settings(f"{folder}/model.safetensors.index.json").part("weight_map")
        if not shards.values:
            files.refuse(
                f"it has no {PurePosixPath(folder, 'model.safetensors')}. A pickle, such as "
                "pytorch_model.bin, is never read: save the model again with save_pretrained."
            )
        names = sorted({shards.get(key, str) for key in shards.values})
        return [files.find(f"{folder}/{it}") or files.refuse(f"it has no {it}.") for it in names]

    def _open(self, path: Path) -> Any:
        from safetensors import SafetensorError, safe_open

        try:
            return safe_open(path, "numpy")
        except SafetensorError as error:
            self.files.refuse(f"{path.name} is damaged or incomplete ({error}). Fetch it again.")

    def stored(self, name: str, *shape: int | None) -> HostArray:
        """In the file's own dtype. A size of None may be any."""
        if name not in self._places:
            self.files.refuse(f"it lacks the weight {name!r}.")
        path, key = self._places[name]
        self.unread.discard(name)
        with self._open(path) as file:  # each time, so that the pages that were read are let go
            found, dtype = file.get_slice(key).get_shape(), file.get_slice(key).get_dtype()
            sizes = zip(found, shape, strict=False)
            if len(found) != len(shape) or any(b not in (a, None) or not a for a, b in sizes):
                self.files.refuse(f"{key} has shape {tuple(found)}, but its settings need {shape}.")
            if dtype not in _FLOATS:
                self.files.refuse(f"{key} holds {dtype}. Load the model from before quantisation.")
            return file.get_tensor(key)

    def floats(self, name: str, *shape: int | None) -> HostArray:
        return self.stored(name, *shape).astype(np.float32, copy=False)

    def layer(
        self, name: str, *shape: int | None, has_bias: bool = True
    ) -> tuple[HostArray, HostArray]:
        """The weight and the bias of a linear layer or of a norm."""
        weight = self.floats(f"{name}.weight", *shape)
        if has_bias:
            return weight, self.floats(f"{name}.bias", len(weight))
        return weight, np.zeros(len(weight), np.float32)
