"""DP-SGD (Abadi et al., 2016) through Opacus."""

import math
from typing import Literal, Self

import torch
from pydantic import Field, model_validator

from defenses.dp_sgd.accounting import Budget, check_budget_options, checked_delta, noise_for_epsilon
from defenses.dp_sgd.clipping import private_gradient
from fedsim import Batch, Client, Config, Defense, Model, Refusal, Signal, Strength, Training, View

_DEFAULT_NOISE_MULTIPLIER = 1.0


class DpSgd(Defense):
    """Clips each person's gradient, adds Gaussian noise, samples by Poisson and accounts for epsilon."""

    # One of these two. Without either, a noise multiplier of 1.
    noise_multiplier: float | None = Field(None, ge=0)
    target_epsilon: float | None = Field(None, gt=0)
    max_grad_norm: float = Field(1.0, gt=0)
    # None: 1e-5, or less for a client of over 10,000 people.
    delta: float | None = Field(None, gt=0, lt=1)
    max_epsilon: float | None = Field(None, gt=0)
    accountant: Literal["rdp", "prv"] = "rdp"
    # The most records that pass the model at once. None: as many as hold 1,024 tokens, or 4,096 on a GPU.
    physical_batch_size: int | None = Field(None, ge=1)
    strength = Strength("noise_multiplier", 1e-3, 2.0)
    configures_last = True
    reports_epsilon = True
    keeps_guarantee = True

    @model_validator(mode="after")
    def _one_way_to_set_the_noise(self) -> Self:
        check_budget_options(self.noise_multiplier, self.target_epsilon, self.max_epsilon)
        return self

    def check_run(self, config: Config) -> list[str]:
        local, warnings = config.training, []
        if local.max_grad_norm:
            warnings.append("it clips each person's gradient in place of training.max_grad_norm.")
        if local.bf16:
            warnings.append("clipping needs exact norms, so it trains in float32 despite training.bf16.")
        return warnings

    def configure(self, training: Training, client: Client) -> Training:
        if training.gradient:
            raise Refusal("another defense computes the gradient, which would void epsilon. Keep one.")
        training = _sampling_people(training, client)
        rate = training.batch_size / client.people
        delta = checked_delta(self.delta, client.people)
        noise = _DEFAULT_NOISE_MULTIPLIER if self.noise_multiplier is None else self.noise_multiplier
        if self.target_epsilon:
            steps = client.rounds * training.steps
            noise = noise_for_epsilon(self.target_epsilon, delta, rate, steps, self.accountant)
        budget = Budget(client, noise, rate, delta, self.accountant, self.max_epsilon)
        budget.refuse_overspending(training.steps)

        def gradient(model: Model, batch: Batch, generator: torch.Generator) -> None:
            # Booked first: a crash may then overstate epsilon, but never understate it.
            budget.spend_step()
            private_gradient(
                model,
                batch,
                self.max_grad_norm,
                noise,
                training.batch_size,
                generator,
                self.physical_batch_size or training.micro_batch_size,
            )

        published = {**training.published, "noise_multiplier": noise, "max_grad_norm": self.max_grad_norm}
        return training.replace(gradient=gradient, published=published, max_grad_norm=0)

    def allow_for(self, view: View) -> View:
        noisy = view.with_noise(self._deviation(view.training))
        return noisy.replace(unknown_scale=True, unknown_record_scales=True)

    def linearise(self, signal: Signal, generator: torch.Generator) -> Signal | None:
        # The signal comes with each person clipped already, to the published norm.
        return (
            signal.with_noise(self._deviation(signal.training) ** 2)
            if "max_grad_norm" in signal.training.published
            else None
        )

    def _deviation(self, training: Training) -> float:
        """The standard deviation of the noise on the mean of a round's gradients, weighted by their rates."""
        on_the_sum = training.published["noise_multiplier"] * self.max_grad_norm
        rates = training.rates()
        return on_the_sum / training.batch_size * math.hypot(*rates) / math.fsum(rates)


def _sampling_people(training: Training, client: Client) -> Training:
    """The batch size counts people, and so does an epoch."""
    size, steps = min(training.batch_size, client.people), training.steps
    if training.sampling == "epochs":
        steps_per_epoch = math.ceil(client.records / training.batch_size)
        steps = math.ceil(steps * math.ceil(client.people / size) / steps_per_epoch)
    return training.replace(sampling="poisson", by_person=True, batch_size=size, steps=steps)
