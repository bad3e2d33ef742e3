"""Finding and loading what Hugging Face stores, on disk first."""

import copy
import functools
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import huggingface_hub
import tokenizers
import transformers

from fedsim.base.errors import InputError
from fedsim.base.files import read_metadata
from fedsim.config.schema import DEFAULT_MODELS
from fedsim.models import ModelConfig, Tokenizer
from fedsim.models.weight_files import ADAPTER_FILES

_Loaded = TypeVar("_Loaded")


@contextmanager
def quietly() -> Iterator[None]:
    """Hide transformers' report about the new task head, and its bars."""
    logging = transformers.utils.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


@contextmanager
def hub_access(offline: bool) -> Iterator[None]:
    before = huggingface_hub.constants.HF_HUB_OFFLINE
    huggingface_hub.constants.HF_HUB_OFFLINE = before or offline
    try:
        yield
    finally:
        huggingface_hub.constants.HF_HUB_OFFLINE = before


def from_pretrained(
    load: Callable[..., _Loaded], name: str, files: Sequence[str], **options: object
) -> _Loaded:
    """Call `load` on what is on disk, and turn to the hub only when something is missing.

    `files` are patterns for what it reads. On a damaged one, transformers raises errors of any kind.
    """
    if Path(name).is_absolute() and not Path(name).is_dir():
        raise InputError(f"There is no model folder {name}. Give a folder or a hub name.")
    # By folder: given a name, transformers asks the hub about adapters even under local_files_only.
    if folder := _folder_on_disk(name):
        try:
            with quietly():
                return load(folder, **options)
        except Exception as error:
            paths = [path for pattern in files for path in sorted(Path(folder).glob(pattern))]
            for path in paths:
                refuse_damaged(path)
            if folder == name or huggingface_hub.constants.HF_HUB_OFFLINE:
                raise InputError(
                    f"Cannot load {', '.join(files)} from {folder}: {_first_line(error)}"
                ) from error
    elif huggingface_hub.constants.HF_HUB_OFFLINE:
        raise InputError(
            f"The model '{name}' is not on this machine, and the run is offline. Give its folder."
        )
    verbosity = transformers.utils.logging.get_verbosity()
    transformers.utils.logging.set_verbosity_error()
    try:
        return load(name, **options)
    except Exception as error:  # The errors of httpx and hf_xet share no base class with transformers'.
        raise InputError(
            f"Cannot load the model '{name}': {_first_line(error)}\n"
            "If its download broke off, run again. Otherwise give a model folder, or a hub name such as "
            f"{DEFAULT_MODELS['en']}."
        ) from error
    finally:
        transformers.utils.logging.set_verbosity(verbosity)


def _first_line(error: Exception) -> str:
    line = str(error).strip().partition("\n")[0]
    return line if isinstance(error, OSError | ValueError) else f"{type(error).__name__}: {line}"


def refuse_damaged(path: Path) -> None:
    if path.suffix == ".safetensors":
        read_metadata(path)
        return
    try:
        fields = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged: {error}.") from error
    if not fields or not isinstance(fields, dict):
        raise InputError(f"{path} is damaged: it holds no settings.")


def _folder_on_disk(name: str) -> str | None:
    if Path(name).is_dir():
        return name
    try:
        config = huggingface_hub.try_to_load_from_cache(name, "config.json")
    except huggingface_hub.errors.HFValidationError:
        return None
    return str(Path(config).parent) if isinstance(config, str) else None


def adapter_on_disk(name: str) -> str | None:
    """The folder of an adapter that is named as on the hub. None for anything else."""
    if (folder := _folder_on_disk(name)) and (
        folder == name or not Path(folder, "adapter_config.json").exists()
    ):
        return None
    try:
        config = huggingface_hub.hf_hub_download(name, "adapter_config.json")
        huggingface_hub.snapshot_download(name, allow_patterns=[*ADAPTER_FILES, "*.json", "*.txt"])
    except Exception:  # Loading it as a whole model then says what is wrong.
        return None
    return str(Path(config).parent)


def fingerprint(name: str) -> list[tuple[str, int, int]]:
    """The path, size and time of each file of weights, so that a cache can tell when they change."""
    folder = _folder_on_disk(name)
    files = (
        [file for file in Path(folder).iterdir() if file.suffix in (".safetensors", ".bin")] if folder else []
    )
    return sorted((str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files)


def load_model_config(name: str) -> ModelConfig:
    def of_a_known_type(name: str, **options: object) -> ModelConfig:
        kind = transformers.PreTrainedConfig.get_config_dict(name, **options)[0].get("model_type")
        if kind and kind not in transformers.CONFIG_MAPPING:
            raise ValueError(
                f"transformers has no model_type '{kind}', and fedsim runs no code that comes with a model."
                " docs/models.md lists the families, and shows how to add one."
            )
        return transformers.AutoConfig.from_pretrained(name, **options)

    return from_pretrained(of_a_known_type, name, ["config.json"], trust_remote_code=False)


def load_tokenizer(name: str) -> Tokenizer:
    """While its files stay the same, callers share its vocabulary. None may add tokens to it."""
    folder = _folder_on_disk(name)
    files = (
        {file.absolute(): file.stat() for file in Path(folder).glob("*") if file.is_file()} if folder else {}
    )
    state = frozenset((file, each.st_size, each.st_ctime_ns) for file, each in files.items())
    return copy.copy(_load_tokenizer(name, state))


@functools.lru_cache(maxsize=8)
def _load_tokenizer(name: str, state_of_files: object) -> Tokenizer:
    def with_vocabulary(name: str, **options: object) -> Tokenizer:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
        # Without its files, transformers builds a tokenizer that turns all text into [UNK].
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise OSError("it has no tokenizer files.")
        # transformers ignores the setting there, and warns at the first decoding.
        if tokenizer.is_fast and isinstance(tokenizer.backend_tokenizer.model, tokenizers.models.BPE):
            tokenizer.clean_up_tokenization_spaces = False
        return tokenizer

    files = ["tokenizer.json", "tokenizer_config.json", "config.json"]
    return from_pretrained(with_vocabulary, name, files, trust_remote_code=False)
