"""Weights as people save them: safetensors, torch's and NumPy's files, shards and model folders."""

import json
import re
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedsim.base.errors import InputError
from fedsim.base.files import read_tensors
from fedsim.base.limits import free_memory
from fedsim.base.tensors import Tensors

ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
# In the order in which peft and transformers look for them.
_IN_A_FOLDER = (
    *ADAPTER_FILES,
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
)
_SHARD = re.compile(r"-\d{5}-of-\d{5}(?=\.)")


def read_weights(path: Path) -> Tensors:
    """By the names in the file, or for a list by places. One shard stands for all of them."""
    if path.is_dir():
        if not (found := [path / name for name in _IN_A_FOLDER if (path / name).is_file()]):
            raise InputError(f"{path} holds none of {', '.join(_IN_A_FOLDER)}. Give the file of weights.")
        path = found[0]
    elif _SHARD.search(path.name):
        path = path.with_name(f"{_SHARD.sub('', path.name)}.index.json")
    tensors = _read_shards(path) if path.name.endswith(".index.json") else _read_file(path)
    for name, tensor in tensors.items():
        if not tensor.float().isfinite().all():
            raise InputError(f"{path} holds NaN or infinity in {name}.")
    # NumPy's means are often float64.
    return {name: each.float() if each.dtype == torch.float64 else each for name, each in tensors.items()}


def _read_shards(index: Path) -> Tensors:
    with _reading(index, "an index of shards"):
        places = dict(json.loads(index.read_bytes())["weight_map"])
        shards = [index.with_name(name) for name in dict.fromkeys(places.values())]
    tensors = {name: tensor for shard in shards for name, tensor in _read_file(shard).items()}
    if missing := [name for name in places if name not in tensors]:
        raise InputError(f"{index} lists {missing[0]}, which {places[missing[0]]} lacks.")
    return tensors


def _read_file(path: Path) -> Tensors:
    """By its content, since `.bin` and `.pt` are used for any format."""
    with _reading(path, "a file of weights in the format of safetensors, torch.save or numpy.savez"):
        with path.open("rb") as file:
            start = file.read(9)
        if start.startswith(b"version h"):
            raise InputError(f"{path} only points to its weights. Fetch them with `git lfs pull`.")
        if start[8:] == b"{":
            return read_tensors(path)
        if not (members := _members(path)) or not all(name.endswith(".npy") for name in members):
            return _state_dict_in(read_pickle(path), path)
        with np.load(path, allow_pickle=False) as arrays:
            try:
                return {name.removeprefix("arr_"): torch.from_numpy(arrays[name]) for name in arrays}
            except (TypeError, ValueError) as error:
                raise InputError(
                    f"{path} holds something other than arrays of numbers. Save Flower's weights as"
                    " numpy.savez(file, *parameters_to_ndarrays(parameters))."
                ) from error


def _members(path: Path) -> list[str]:
    """Those of a zip file, if they fit in memory."""
    if not zipfile.is_zipfile(path):
        return []
    with zipfile.ZipFile(path) as archive:
        if (size := sum(each.file_size for each in archive.infolist())) > free_memory():
            raise InputError(f"{path} unpacks to {size / 1e9:,.1f} GB, which is more than the free memory.")
        return archive.namelist()


class _Inert:
    """Takes the place of any class or function that a pickle names, so that none is imported or run."""

    def __init__(self, *arguments: object) -> None:
        # As of an Enum.
        self.value = arguments[-1] if arguments else None


def read_pickle(path: Path) -> Any:
    """What `torch.save` wrote. Of an object, such as a checkpoint's settings, it gives the attributes."""
    with _reading(path, "a file that torch.save wrote"), warnings.catch_warnings(action="ignore"):
        named = torch.serialization.get_unsafe_globals_in_checkpoint(path) if _members(path) else []
        with torch.serialization.safe_globals([(_Inert, name) for name in named]):
            return torch.load(path, map_location="cpu", weights_only=True)


def _state_dict_in(saved: object, path: Path) -> Tensors:
    """A training checkpoint holds it under a key of any name, beside the optimizer's state and the like."""
    if isinstance(saved, list | tuple) and saved and all(map(torch.is_tensor, saved)):
        saved = dict(enumerate(saved))
    found = {}
    for key, part in [("its top", saved), *saved.items()] if isinstance(saved, Mapping) else ():
        items = part.items() if isinstance(part, Mapping) else ()
        tensors = {str(name): each for name, each in items if torch.is_tensor(each)}
        if any("." in name or name == "0" for name in tensors):
            found[str(key)] = tensors
    if len(found) > 1:
        raise InputError(f"{path} holds several sets of weights: {', '.join(found)}. Save one alone.")
    if not found:
        raise InputError(f"{path} holds no state dict. Save it as torch.save(model.state_dict(), file).")
    # Copies, since tied tensors share their memory.
    return {name: tensor.detach().clone() for name, tensor in found.popitem()[1].items()}


@contextmanager
def _reading(path: Path, kind: str) -> Iterator[None]:
    """On a damaged file, the libraries raise errors of any kind. torch's advises to let the file run code."""
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    try:
        yield
    except InputError:
        raise
    except PermissionError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except Exception as error:
        raise InputError(
            f"{path} is truncated, or is not {kind}. fedsim reads no pickle that needs code to run."
        ) from error
