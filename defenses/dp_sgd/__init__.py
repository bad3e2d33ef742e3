"""DP-SGD (Abadi et al., 2016) through Opacus."""

from typing import Literal, Self

import torch
from pydantic import Field, model_validator

from defenses.dp_sgd.accounting import Budget, checked_delta, noise_for_epsilon
from defenses.dp_sgd.clipping import private_gradient
from fedsim import Batch, Client, Defense, Model, Refusal, Signal, Strength, Training, View

_DEFAULT_NOISE_MULTIPLIER = 1.0


class DpSgd(Defense):
    """Clips each record's gradient, adds Gaussian noise, samples by Poisson and accounts for epsilon."""

    # One of these two. Without either, a noise multiplier of 1.
    noise_multiplier: float | None = Field(None, ge=0)
    target_epsilon: float | None = Field(None, gt=0)
    max_grad_norm: float = Field(1.0, gt=0)
    # None: 1e-5, or less for a client of over 10,000 records.
    delta: float | None = Field(None, gt=0, lt=1)
    max_epsilon: float | None = Field(None, gt=0)
    accountant: Literal["rdp", "prv"] = "rdp"
    strength = Strength("noise_multiplier", 1e-3, 2.0)
    configures_last = True
    reports_epsilon = True

    @model_validator(mode="after")
    def _one_way_to_set_the_noise(self) -> Self:
        if self.noise_multiplier is not None and self.target_epsilon is not None:
            raise ValueError("give noise_multiplier or target_epsilon, not both.")
        if self.target_epsilon and self.max_epsilon and self.target_epsilon > self.max_epsilon:
            raise ValueError("target_epsilon lies above max_epsilon. Lower it, or raise the cap.")
        return self

    def configure(self, training: Training, client: Client) -> Training:
        if training.gradient:
            raise Refusal("another defense computes the gradient, which would void epsilon. Keep one.")
        rate = min(1.0, training.batch_size / client.records)
        delta = checked_delta(self.delta, client.records)
        noise = _DEFAULT_NOISE_MULTIPLIER if self.noise_multiplier is None else self.noise_multiplier
        if self.target_epsilon:
            steps = client.rounds * training.steps
            noise = noise_for_epsilon(self.target_epsilon, delta, rate, steps, self.accountant)
        budget = Budget(client, noise, rate, delta, self.accountant, self.max_epsilon)
        budget.refuse_overspending(training.steps)

        def gradient(model: Model, batch: Batch, generator: torch.Generator) -> None:
            # Booked first: a crash may then overstate epsilon, but never understate it.
            budget.spend_step()
            private_gradient(model, batch, self.max_grad_norm, noise, training.batch_size, generator)

        published = {**training.published, "noise_multiplier": noise, "max_grad_norm": self.max_grad_norm}
        return training.replace(sampling="poisson", gradient=gradient, published=published)

    def allow_for(self, view: View) -> View:
        noisy = view.with_noise(self._deviation(view.training))
        return noisy.replace(unknown_scale=True, unknown_record_scales=True)

    def linearise(self, signal: Signal, generator: torch.Generator) -> Signal | None:
        # The signal comes with each record clipped already, to the published norm.
        return (
            signal.with_noise(self._deviation(signal.training) ** 2)
            if "max_grad_norm" in signal.training.published
            else None
        )

    def _deviation(self, training: Training) -> float:
        """The standard deviation of the noise on the mean of a round's gradients."""
        on_the_sum = training.published["noise_multiplier"] * self.max_grad_norm
        return on_the_sum / training.batch_size / training.steps**0.5
