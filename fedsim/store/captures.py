"""What the server saw, stored so that it describes itself.

captures/model/             the architecture, the tokenizer and the tensors that never train
captures/weights/           the trained tensors as they were sent, once a round
captures/<client>-r<n>.*    one reply: its tensors, and a description that is written last
"""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from pydantic import Field

from fedsim.config.schema import PluginEntry
from fedsim.errors import InputError
from fedsim.models import Model, Tokenizer, trained_tensors
from fedsim.store.files import read_tensors, write_tensors, write_text
from fedsim.store.folder import round_stem
from fedsim.store.plans import ModelPlan, Stored
from fedsim.tensors import Tensors
from fedsim.training.settings import Training

MODEL_FOLDER = "model"
MODEL_PLAN = "plan.json"
FROZEN_TENSORS = "frozen.safetensors"
WEIGHTS_FOLDER = "weights"
# Beside a matrix stored without its zero rows: for each row of the whole, whether it was kept.
_KEPT_ROWS = ":kept_rows"


class Capture(Stored):
    # One client, or several for an aggregate.
    contributors: tuple[str, ...] = Field(min_length=1)
    round: int
    training: Training
    defenses: tuple[PluginEntry, ...]
    # The tensors that the reply holds, and the file in weights/ with their values as they were sent.
    tensors: tuple[str, ...]
    weights: str = Field(pattern=r"^[\w-]+\.safetensors$")
    tampered: bool = False

    @property
    def client(self) -> str:
        return "+".join(self.contributors)


class CaptureWriter:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def write_model(self, plan: ModelPlan, model: Model, tokenizer: Tokenizer) -> None:
        folder = self.folder / MODEL_FOLDER
        with tempfile.TemporaryDirectory() as scratch:
            model.config.save_pretrained(scratch)
            tokenizer.save_pretrained(scratch)
            for file in Path(scratch).glob("*.json"):
                write_text(folder / file.name, file.read_text(encoding="utf-8"))
        trained = trained_tensors(model)
        frozen = {name: tensor for name, tensor in model.state_dict().items() if name not in trained}
        write_tensors(folder / FROZEN_TENSORS, frozen)
        plan.save(folder / MODEL_PLAN)

    def write_weights(self, stem: str, weights: Tensors) -> str:
        name = f"{stem}.safetensors"
        write_tensors(self.folder / WEIGHTS_FOLDER / name, weights)
        return name

    def write_reply(self, capture: Capture, reply: Tensors) -> Path:
        # A name comes from the client's reply, so it is not trusted to stay inside the folder.
        stem = round_stem(capture.client, capture.round).replace("/", "_").replace("\\", "_")
        path = self.folder / f"{stem}.json"
        write_tensors(reply_file(path), _without_zero_rows(reply))
        capture.save(path)
        return path


def reply_file(capture_path: Path) -> Path:
    return capture_path.with_suffix(".safetensors")


def read_reply(capture_path: Path) -> Tensors:
    reply = read_tensors(reply_file(capture_path))
    for key in [key for key in reply if key.endswith(_KEPT_ROWS)]:
        name, kept = key.removesuffix(_KEPT_ROWS), reply.pop(key)
        rows = reply[name]
        reply[name] = rows.new_zeros(len(kept), rows.shape[1])
        reply[name][kept] = rows
    return reply


def _without_zero_rows(reply: Tensors) -> Tensors:
    """An embedding table's gradient is a fifth of BERT-base, and nearly all of it is zero."""
    stored = dict(reply)
    for name, tensor in reply.items():
        if "embeddings" in name and tensor.dim() == 2:
            kept = torch.logical_or(tensor.amax(1), tensor.amin(1))
            if 2 * kept.sum() < len(kept):
                stored[name], stored[name + _KEPT_ROWS] = tensor[kept], kept
    return stored


def list_captures(folder: Path) -> Sequence[Path]:
    paths = sorted(folder.glob("*.json"))
    if not paths:
        raise InputError(f"{folder.parent} holds no captures. Give the folder of a run, which has captures/.")
    return paths
