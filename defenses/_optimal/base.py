"""A defense that changes each step's gradient by its moments."""

from typing import Literal

import torch
from pydantic import Field

from defenses._optimal.calibration import calibrate
from defenses._optimal.moments import Moments
from fedsim import (
    AgreedModel,
    Batch,
    Client,
    Defense,
    InputError,
    Linearised,
    Model,
    Refusal,
    Tensors,
    Training,
    trained_tensors,
)


class Calibrated(Defense):
    # `private_batch` is the papers' form. Its scales and masks follow the batch, and so leak it.
    calibration: Literal["public", "private_batch"] = "public"
    # A file of public text. None: synthetic records.
    text: str | None = None
    # Under `public`, each probe has a batch of its own.
    probes: int = Field(16, ge=1)
    file_options = ("text",)

    def change(self, gradient: Tensors, moments: Moments, generator: torch.Generator) -> None:
        """In place."""
        raise NotImplementedError

    def cautions(self) -> list[str]:
        leaks = "it calibrates on the private batch, so its scales or masks themselves reveal that batch."
        return [leaks] if self.calibration == "private_batch" else []

    def configure(self, training: Training, client: Client) -> Training:
        if training.gradient:
            raise Refusal("another defense computes the gradient. Keep one.")
        public = self.calibration == "public"
        calibrated = calibrate(client.model, self.text, self.probes) if public and client.model else None

        def gradient(model: Model, batch: Batch, generator: torch.Generator) -> None:
            tensors = trained_tensors(model)
            if not public:
                linear = Linearised(model, batch)
                sensitivities = linear.sensitivities(linear.draw_probe(generator) for _ in range(self.probes))
                values = {name: tensor.clone() for name, tensor in linear.gradient.items()}
                self.change(values, Moments.of(sensitivities, linear.gradient), generator)
            elif calibrated is None:
                raise Refusal("it needs the federation's model to calibrate on.")
            else:
                grads = torch.autograd.grad(batch.loss(model), list(tensors.values()), materialize_grads=True)
                values = {name: grad.contiguous() for name, grad in zip(tensors, grads, strict=True)}
                self.change(values, calibrated, generator)
            for name, tensor in tensors.items():
                tensor.grad = values[name]

        return training.replace(gradient=gradient)

    def public_moments(self, model: AgreedModel | None) -> Moments | None:
        """What anyone can work out. None where that takes the private batch, or files that are not here."""
        if self.calibration != "public" or model is None:
            return None
        try:
            return calibrate(model, self.text, self.probes)
        except InputError:
            return None
