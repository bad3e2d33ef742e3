"""How a client trains in one round. All of it is public: the reply states it."""

from collections.abc import Callable
from typing import Any, Literal

from pydantic import Field

from fedsim.base.options import Options
from fedsim.config.schema import OptimizerName, Upload

ADAMW_WEIGHT_DECAY = 0.01


class Training(Options):
    upload: Upload = "gradients"
    # Nominal: under Poisson sampling the drawn size differs, and stays private.
    batch_size: int = Field(4, ge=1)
    max_length: int = Field(256, ge=3)
    steps: int = Field(1, ge=1)
    # `shuffle` draws full batches without repeats; `epochs` also keeps each epoch's last, smaller one.
    sampling: Literal["shuffle", "epochs", "poisson"] = "shuffle"
    # The rate of every dropout layer. None leaves the model's own.
    dropout: float | None = Field(None, ge=0, lt=1)
    optimizer: OptimizerName = "sgd"
    lr: float = Field(1e-2, gt=0)
    proximal_mu: float = Field(0.0, ge=0)
    # Shell-style patterns for tensors that this client does not train. It sends no change for them.
    frozen: tuple[str, ...] = ()
    # Numbers that a defense worked out and the server may know, such as a noise multiplier.
    published: dict[str, float] = Field(default_factory=dict)
    # Takes (model, batch, generator) and sets `.grad` on the trained tensors, in place of a plain backward.
    gradient: Callable[..., None] | None = Field(None, exclude=True)

    def replace(self, **changes: Any) -> "Training":
        return Training(**{**dict(self), **changes})
