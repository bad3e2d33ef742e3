"""How a client trains in one round. All of it is public: the reply states it."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Literal

from pydantic import Field

from fedsim.base.errors import InputError
from fedsim.base.options import Options
from fedsim.config.schema import OptimizerName, Schedule, TrainerKeys, Upload
from fedsim.training.trainer import trainer_keys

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
        weight_decay, max_grad_norm, lr_scheduler_type, warmup_steps, bf16: As [in the
            config](models.md#trainers-settings).
        adam_beta1, adam_beta2, adam_epsilon: The same.
        proximal_mu: The weight of FedProx's term.
        batch_size: Of one optimizer step. Nominal: under Poisson sampling the drawn size stays private.
        micro_batch_size: Under gradient accumulation, the records in each of a step's backward passes.
        sampling: `shuffle` draws full batches without repeats, `epochs` also keeps each epoch's smaller last
            one, and `poisson` draws each record independently.
        by_person: Whether `batch_size` and `sampling` count people, each drawn with all their records.
        dropout: Every layer's rate. None leaves the model's own.
        frozen: Shell-style patterns for tensors that this client leaves unchanged.
        published: Numbers that the server may know, such as a noise multiplier.
        gradient: Takes (model, batch, generator) and sets `.grad`, in place of a backward pass. It gets a
            step's whole batch, in float32.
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
    weight_decay: float | None = Field(None, ge=0)
    max_grad_norm: float = Field(0.0, ge=0)
    lr_scheduler_type: Schedule = "constant"
    warmup_steps: float = Field(0.0, ge=0)
    micro_batch_size: int | None = Field(None, ge=1)
    bf16: bool = False
    adam_beta1: float = Field(0.9, ge=0, lt=1)
    adam_beta2: float = Field(0.999, ge=0, lt=1)
    adam_epsilon: float = Field(1e-8, gt=0)
    proximal_mu: float = Field(0.0, ge=0)
    frozen: tuple[str, ...] = ()
    published: dict[str, float] = Field(default_factory=dict)
    gradient: Callable[..., None] | None = Field(None, exclude=True)

    @staticmethod
    def from_training_arguments(args: object, records: int | None = None) -> "Training":
        """The round of a client that sends its weights after a new `Trainer` with transformers' `args` has
        trained on so many `records`.
        """
        keys = trainer_keys(args)
        size, steps, epochs = keys.pop("batch_size"), keys.pop("steps", None), keys.pop("epochs", None)
        if epochs and not records:
            raise InputError("num_train_epochs needs the number of records. Give it, or set max_steps.")
        return training_of(TrainerKeys(**keys), size, steps, epochs, records, upload="weights")

    def replace(self, **changes: object) -> "Training":
        fields = {**dict(self), **changes}
        if fields["gradient"]:
            fields |= {"micro_batch_size": None, "bf16": False}
        return Training.model_validate(fields)

    @property
    def decay_rate(self) -> float:
        if self.weight_decay is not None:
            return self.weight_decay
        return ADAMW_WEIGHT_DECAY if self.optimizer == "adamw" else 0.0

    def decays(self, name: str) -> bool:
        """Whether the optimizer applies `decay_rate` to this tensor."""
        from fedsim.models.names import is_bias_or_norm

        return bool(self.decay_rate) and (self.weight_decay is None or not is_bias_or_norm(name))

    def decayed(self, name: str, sent: "Tensor") -> "Tensor":
        """What the round makes of a tensor without a gradient, to the bit."""
        tensor = sent.clone()
        for rate in self.rates() if self.decays(name) else ():
            if self.optimizer == "sgd":
                tensor.add_(tensor * self.decay_rate, alpha=-rate)
            else:
                tensor.mul_(1 - rate * self.decay_rate)
        return tensor

    def rates(self) -> list[float]:
        """Each step's learning rate."""
        if self.lr_scheduler_type == "constant":
            return [self.lr] * self.steps
        import torch
        from transformers import get_scheduler

        warm_up = math.ceil(self.steps * self.warmup_steps) if self.warmup_steps < 1 else self.warmup_steps
        optimizer = torch.optim.SGD([torch.zeros(())], self.lr)
        (factor,) = get_scheduler(self.lr_scheduler_type, optimizer, int(warm_up), self.steps).lr_lambdas
        return [self.lr * factor(step) for step in range(self.steps)]

    @property
    def passes(self) -> int:
        """The backward passes of a full step."""
        return math.ceil(self.batch_size / (self.micro_batch_size or self.batch_size))

    @property
    def travel(self) -> float:
        """A weight difference over minus the mean gradient, or under Adam over the mean step."""
        adds_up = self.optimizer == "sgd" and self.upload == "weights"
        return (math.fsum(self.rates()) or self.lr) * (self.passes if adds_up else 1)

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


def training_of(
    keys: TrainerKeys,
    batch_size: int,
    steps: int | None,
    epochs: int | None,
    records: int | None,
    **others: object,
) -> Training:
    """`batch_size` is that of one backward pass, as in `Trainer`. `epochs` replace `steps`.

    Without a client's number of `records`, the settings are nominal: an epoch is one full step.
    """
    per_step = batch_size * keys.gradient_accumulation_steps
    size = min(per_step, records or per_step)
    training = Training(
        **keys.model_dump(include=TrainerKeys.model_fields.keys() - {"gradient_accumulation_steps"}),
        batch_size=size,
        micro_batch_size=batch_size if batch_size < size else None,
        steps=epochs * math.ceil((records or size) / size) if epochs else steps or 1,
        sampling="epochs" if epochs else "shuffle",
    ).replace(**others)
    if (records or not epochs) and not any(training.rates()):
        raise InputError(
            "A warm-up starts each round at a learning rate of 0, so a round of one step learns nothing. "
            "Take more steps, or drop warmup_steps."
        )
    return training
