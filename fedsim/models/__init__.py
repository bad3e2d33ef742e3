"""Loading Hugging Face models and tokenizers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import huggingface_hub
import transformers

from fedsim.base.errors import InputError
from fedsim.config.schema import DEFAULT_MODELS
from fedsim.data.records import Task

if TYPE_CHECKING:
    from fedsim.base.tensors import Tensors

# transformers resolves most of its names at run time, which leaves nothing for a type checker.
Model = Any
Tokenizer = Any

HEADS: dict[Task, str] = {
    "ner": "AutoModelForTokenClassification",
    "classification": "AutoModelForSequenceClassification",
}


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


def task_of(architecture: str) -> Task | None:
    """What the head of the transformers class of this name is for."""
    return next(
        (task for task, head in HEADS.items() if architecture.endswith(head.removeprefix("AutoModel"))), None
    )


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


def build_model(name: str, task: Task, labels: Sequence[str], seed: int, new_head: bool = False) -> Model:
    """The pretrained model with a head for `labels`. Every party builds the same one from `seed`."""
    import torch

    from fedsim.base.seeds import derive_seed, seeded

    def load(name: str, **options: Any) -> Model:
        with seeded(derive_seed(seed, "head")):
            return getattr(transformers, HEADS[task]).from_pretrained(name, **options)

    model = from_pretrained(
        load,
        name,
        id2label=dict(enumerate(labels)),
        label2id={label: index for index, label in enumerate(labels)},
        ignore_mismatched_sizes=True,
        attn_implementation="eager",
        dtype=torch.float32,
    )
    with seeded(derive_seed(seed, "new head")):
        for part in model.children() if new_head else ():
            for layer in part.modules() if part is not model.base_model else ():
                if isinstance(layer, torch.nn.Linear):
                    torch.nn.init.normal_(layer.weight, std=model.config.initializer_range)
                    torch.nn.init.zeros_(layer.bias)
    return model


def trained_tensors(model: Model) -> "Tensors":
    return {name: tensor for name, tensor in model.named_parameters() if tensor.requires_grad}


def first_position(model: Model) -> int:
    """The row of the position table that a record's first token uses: 0, but 2 in RoBERTa."""
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return 0 if padding is None else padding + 1


def fit_head(model: Model, weights: "Tensors") -> None:
    """Give the head the widths that `weights` has. A tampering server may have changed them."""
    import torch

    for name, layer in model.named_modules():
        sent = weights.get(f"{name}.weight")
        if is_in_head(name) and sent is not None and sent.dim() == 2 and sent.shape != layer.weight.shape:
            layer.out_features, layer.in_features = sent.shape
            layer.weight = torch.nn.Parameter(layer.weight.new_empty(sent.shape))
            layer.bias = torch.nn.Parameter(layer.bias.new_empty(len(sent)))


def is_in_head(name: str) -> bool:
    return bool({"pooler", "pre_classifier", "classifier"} & set(name.split(".")))
