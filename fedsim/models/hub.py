"""Finding and loading what Hugging Face stores, on disk first."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import huggingface_hub
import transformers

from fedsim.base.errors import InputError
from fedsim.config.schema import DEFAULT_MODELS
from fedsim.models import Tokenizer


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


def from_pretrained(load: Callable[..., Any], name: str, **options: Any) -> Any:
    """Call `load` on what is on disk, and turn to the hub only when something is missing."""
    if Path(name).is_absolute() and not Path(name).is_dir():
        raise InputError(f"There is no model folder {name}. Give a folder or a hub name.")
    with suppress(OSError, ValueError), quietly():
        # By folder: given a name, transformers asks the hub about adapters even under local_files_only.
        if folder := _folder_on_disk(name):
            return load(folder, **options)
    if huggingface_hub.constants.HF_HUB_OFFLINE and not _folder_on_disk(name):
        raise InputError(
            f"The model '{name}' is not on this machine, and the run is offline. Give its folder."
        )
    verbosity = transformers.utils.logging.get_verbosity()
    transformers.utils.logging.set_verbosity_error()
    try:
        return load(name, **options)
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot load the model '{name}': {str(error).strip().splitlines()[0]}\n"
            f"Give a model folder, or a hub name such as {DEFAULT_MODELS['en']}."
        ) from error
    finally:
        transformers.utils.logging.set_verbosity(verbosity)


def _folder_on_disk(name: str) -> str | None:
    if Path(name).is_dir():
        return name
    config = huggingface_hub.try_to_load_from_cache(name, "config.json")
    return str(Path(config).parent) if isinstance(config, str) else None


def fingerprint(name: str) -> list[tuple[str, int, int]]:
    """It changes when the weights under this name do."""
    folder = _folder_on_disk(name)
    files = (
        [file for file in Path(folder).iterdir() if file.suffix in (".safetensors", ".bin")] if folder else []
    )
    return sorted((str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files)


def load_tokenizer(name: str) -> Tokenizer:
    def with_vocabulary(name: str, **options: Any) -> Tokenizer:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
        # Without its files, transformers builds a tokenizer that turns all text into [UNK].
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise OSError("it has no tokenizer files.")
        return tokenizer

    return from_pretrained(with_vocabulary, name)
