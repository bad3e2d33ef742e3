"""The trained model as a folder: saving it when training ends, and loading it for prediction."""

import tempfile
from pathlib import Path

import torch

from fedsim.base.errors import InputError
from fedsim.base.files import atomically, read_tensors, sync, write_tensors
from fedsim.base.plugins import names_code
from fedsim.base.tensors import Tensors
from fedsim.defense.agreed import AgreedModel
from fedsim.defense.faults import shapes_of
from fedsim.defense.loading import load_tunings
from fedsim.models import Model, Tokenizer, tied_copies, trained_tensors
from fedsim.models.adapters import merge_adapters
from fedsim.models.building import blank_model, build_model
from fedsim.models.hub import load_model_config, load_tokenizer
from fedsim.models.names import PROMPT

PLAN = "fedsim.json"
# transformers does not look for the second, so it cannot load such a model with a random head.
STOCK_WEIGHTS, TUNED_WEIGHTS = "model.safetensors", "tuned.safetensors"
# The trained tensors that a stock model no longer holds as such, like LoRA's.
MERGED_TENSORS = "merged.safetensors"


def save_model(
    folder: str | Path, agreed: AgreedModel, weights: Tensors, max_length: int | None = None
) -> None:
    """Save a trained model as a run saves its `model/`.

    Args:
        folder: It must hold no other model.
        agreed, weights: The `AgreedModel`, and the tensors that trained.
        max_length: Where the tokenizer will truncate.
    """
    folder = Path(folder).absolute()
    if (folder / "config.json").exists() and not _is_saved_from(folder, agreed):
        raise InputError(f"{folder} holds another model, which is never overwritten. Choose another folder.")
    model, file = _trained(agreed, weights), STOCK_WEIGHTS
    if (stock := _as_stock(agreed, model)) is not None:
        model = stock
    else:
        # Built again, since an earlier tuning may have been undone by now.
        model, file = _trained(agreed, weights), TUNED_WEIGHTS
    tokenizer = agreed.tokenizer()
    tokenizer.model_max_length = max_length or tokenizer.model_max_length
    if file == STOCK_WEIGHTS:
        model.config.architectures = [type(model).__name__]
    agreed.save(folder / PLAN)
    with tempfile.TemporaryDirectory() as scratch:
        model.config.save_pretrained(scratch)
        tokenizer.save_pretrained(scratch)
        for part in filter(Path.is_file, Path(scratch).iterdir()):
            with atomically(folder / part.name) as copy:
                copy.write_bytes(part.read_bytes())
    saved = _own_tensors(model)
    if merged := {name: tensor for name, tensor in weights.items() if name not in saved}:
        write_tensors(folder / MERGED_TENSORS, merged)
    write_tensors(folder / file, saved, format="pt")
    sync(*folder.iterdir(), folder, folder.parent)


def _is_saved_from(folder: Path, agreed: AgreedModel) -> bool:
    """A run that was killed while it saved does so again."""
    return (folder / PLAN).exists() and AgreedModel.load(folder / PLAN).run_id == agreed.run_id


def _trained(agreed: AgreedModel, weights: Tensors) -> Model:
    model = agreed.build()
    if differing := sorted(weights.keys() ^ trained_tensors(model).keys()):
        raise InputError(f"The weights are not the tensors that train, starting with {differing[0]}.")
    if (
        agreed.tunings
        or agreed.adapter is not None
        or shapes_of(weights) != shapes_of(trained_tensors(model))
    ):
        model.load_state_dict(weights, strict=False)
    else:
        # Nothing will write to them, so they need no copy.
        for name, tensor in weights.items():
            model.get_parameter(name).data = tensor.to(torch.float32)
    return model.eval()


def _as_stock(agreed: AgreedModel, model: Model) -> Model | None:
    for tuning in reversed(load_tunings(agreed.tunings)):
        if (stock := tuning.as_stock(model)) is None:
            return None
        model = stock
    merge_adapters(model)
    return None if PROMPT in model.state_dict() else model


def _own_tensors(model: Model) -> Tensors:
    copies = tied_copies(model)
    return {name: tensor for name, tensor in model.state_dict().items() if name not in copies}


def load_model(folder: str | Path, load_code: bool = False) -> tuple[Model, Tokenizer]:
    """The trained model, in evaluation mode, and its tokenizer. It also loads what `transformers` cannot.

    Args:
        folder: The `model/` of a run.
        load_code: Whether to run the file of a tuning that the folder names as `file.py:Name`.
    """
    path = Path(folder).expanduser().absolute()
    if not (path / PLAN).is_file():
        raise InputError(f"{path} holds no model that fedsim saved. Give the folder model/ of a run.")
    agreed, tokenizer = AgreedModel.load(path / PLAN), load_tokenizer(str(path))
    if (path / STOCK_WEIGHTS).is_file():
        return build_model(str(path), agreed.task, agreed.labels, agreed.seed).eval(), tokenizer
    stored = read_tensors(path / TUNED_WEIGHTS)
    if not load_code and (code := [entry.name for entry in agreed.tunings if names_code(entry.name)]):
        raise InputError(f"The model in {path} needs the code {code[0]}. If you trust it, set load_code.")
    model = blank_model(load_model_config(str(path)), agreed.task)
    agreed.tune(model)
    if differing := sorted(stored.keys() ^ _own_tensors(model).keys()):
        raise InputError(f"{path / TUNED_WEIGHTS} does not fit its model, starting with {differing[0]}.")
    model.load_state_dict(stored, strict=False)
    return model.eval(), tokenizer
