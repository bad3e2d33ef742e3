"""How a client trains in one round. All of it is public: the reply states it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Literal

from pydantic import Field

from fedsim.base.options import Options
from fedsim.config.schema import OptimizerName, Upload

if TYPE_CHECKING:
    from torch import Tensor, nn

ADAMW_WEIGHT_DECAY = 0.01
# From one record's loss, logits and labels to the loss that it is trained on.
RecordLoss = Callable[["Tensor", "Tensor", "Tensor"], "Tensor"]


class Training(Options):
    """How a client trains in one round. `replace(...)` gives a checked copy.

    Args:
        upload: `gradients` or `weights`.
        max_length: The most tokens in a record.
        steps, optimizer, lr: Local steps of `sgd`, `adam` or `adamw`.
        proximal_mu: The weight of FedProx's term.
        batch_size: Nominal: under Poisson sampling the drawn size stays private.
        sampling: `shuffle` draws full batches without repeats, `epochs` also keeps each epoch's smaller last
            one, and `poisson` draws each record independently.
        by_person: Whether `batch_size` and `sampling` count people, each drawn with all their records.
        dropout: Every layer's rate. None leaves the model's own.
        frozen: Shell-style patterns for tensors that this client leaves unchanged.
        published: Numbers that the server may know, such as a noise multiplier.
        gradient: Takes (model, batch, generator) and sets `.grad`, in place of a backward pass.
    """

    upload: Upload = "gradients"
    batch_size: int = Field(4, ge=1)
    max_length: int = Field(256, ge=3)
    steps: int = Field(1, ge=1)
    sampling: Literal["shuffle", "epochs", "poisson"] = "shuffle"
    by_person: bool = False
    dropout: float | None = Field(None, ge=0, lt=1)
    optimizer: OptimizerName = "sgd"
    lr: float = Field(1e-2, gt=0)
    proximal_mu: float = Field(0.0, ge=0)
    frozen: tuple[str, ...] = ()
    published: dict[str, float] = Field(default_factory=dict)
    gradient: Callable[..., None] | None = Field(None, exclude=True)

    def replace(self, **changes: object) -> "Training":
        return Training.model_validate({**dict(self), **changes})

    @property
    def weight_decay(self) -> float:
        return ADAMW_WEIGHT_DECAY if self.optimizer == "adamw" else 0.0

    def freezes(self, name: str) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in self.frozen)

    @contextmanager
    def applied_to(self, model: "nn.Module") -> Iterator[None]:
        """Train mode, `dropout` and `frozen`, for one block."""
        import torch

        # ModernBERT keeps its attention's rate as a number.
        rates = {
            (layer, name): rate
            for layer in model.modules()
            for name in ["p" if isinstance(layer, torch.nn.Dropout) else "attention_dropout"]
            if isinstance(rate := getattr(layer, name, None), int | float) and (rate or name == "p")
        }
        frozen = [
            tensor for name, tensor in model.named_parameters() if tensor.requires_grad and self.freezes(name)
        ]
        # Dropout goes off by its rate and not by eval(), under which Opacus records nothing.
        model.train()
        for (layer, name), rate in rates.items():
            setattr(layer, name, rate if self.dropout is None else self.dropout)
        for tensor in frozen:
            tensor.requires_grad_(False)
        try:
            yield
        finally:
            # Clients that share a process share the model.
            model.zero_grad()
            for (layer, name), rate in rates.items():
                setattr(layer, name, rate)
            for tensor in frozen:
                tensor.requires_grad_(True)
