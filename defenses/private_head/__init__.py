"""A head that learns under differential privacy on a frozen encoder. See docs/private-head.md."""

import functools
import math
from collections.abc import Mapping
from typing import Self

import torch
from pydantic import Field, PrivateAttr, model_validator

from defenses.dp_sgd.accounting import check_budget_options, checked_delta
from defenses.private_head.accounting import GaussianBudget, noise_for_epsilon
from defenses.private_head.contributions import HeadContributions
from defenses.private_head.descent import descend, step_shares
from defenses.private_head.features import features_of
from defenses.private_head.mechanism import Mechanism, mean_release
from defenses.private_head.model import Head, add_head
from defenses.private_head.stock import as_stock
from fedsim import Batch, Client, Config, Model, Refusal, Signal, Strength, Tensors, Training, Tuning, View

_DEFAULT_EPSILON = 3.0
# Clients with different labels drift apart in long rounds, and most of all where they tag tokens.
_ROUNDS_FOR_NER, _ROUNDS = 8, 4


class PrivateHead(Tuning):
    """Freezes the encoder, and trains a head on all people at once, each clipped, with Gaussian noise."""

    # One of these two. Without either, an epsilon of 3. The multiplier is that of a whole round.
    target_epsilon: float | None = Field(None, gt=0)
    noise_multiplier: float | None = Field(None, ge=0)
    # None: 1e-5, or less for a client of over 10,000 people.
    delta: float | None = Field(None, gt=0, lt=1)
    max_epsilon: float | None = Field(None, gt=0)
    # How many of the encoder's layers are kept. None: two thirds.
    layers: int | None = Field(None, ge=1)
    # Steps of descent, over all rounds together.
    steps: int = Field(24, ge=1)
    strength = Strength("target_epsilon", 30.0, 0.5)
    configures_last = True
    reports_epsilon = True
    keeps_guarantee = True
    # The records' features, and the last head that the server sent.
    _state: Tensors = PrivateAttr(default_factory=dict)

    @model_validator(mode="after")
    def _one_way_to_set_the_noise(self) -> Self:
        check_budget_options(self.noise_multiplier, self.target_epsilon, self.max_epsilon)
        return self

    def run_defaults(self, given: Mapping[str, object]) -> Mapping[str, object]:
        server = given.get("server")
        strategy = server.get("strategy") if isinstance(server, Mapping) else None
        rounds = _ROUNDS_FOR_NER if given.get("task", "ner") == "ner" else _ROUNDS
        if given.get("upload") == "gradients" or strategy == "fedsgd":
            return {"rounds": rounds, "server": {"optimizer": "sgd", "lr": 1.0}}
        return {"rounds": rounds, "upload": "weights"}

    def check_run(self, config: Config) -> list[str]:
        server = config.server
        steps_once = server.strategy == "fedsgd" and (server.optimizer, server.lr) == ("sgd", 1)
        if not (steps_once or server.strategy in ("fedavg", "fedprox") or server.lr == 0):
            raise Refusal(
                "each client trains the head itself, and the server must take their plain mean. Drop "
                "server.strategy, server.optimizer and server.lr."
            )
        unused = config.training.model_dump(exclude_defaults=True)
        warnings = [f"it sets its own steps, so training.{key} has no effect." for key in unused]
        are_several = len(config.clients) > 1 or any(each.partition for each in config.clients.values())
        if are_several and config.rounds < _ROUNDS:
            warnings.append(
                f"clients whose labels differ learn little in under {_ROUNDS} rounds. Leave `rounds` out."
            )
        return warnings

    def prepare(self, model: Model) -> None:
        add_head(model, self.layers)

    def as_stock(self, model: Model) -> Model | None:
        return as_stock(model)

    def configure(self, training: Training, client: Client) -> Training:
        if training.gradient:
            raise Refusal("another defense computes the gradient, which would void epsilon. Keep one.")
        agreed, delta, noise = client.model, checked_delta(self.delta, client.people), self.noise_multiplier
        if agreed is None:
            raise Refusal("it needs the agreed model, which only fedsim's client round gives it.")
        if noise is None:
            noise = noise_for_epsilon(self.target_epsilon or _DEFAULT_EPSILON, delta, client.rounds)
        budget = GaussianBudget.of(client, noise, delta, self.max_epsilon)
        budget.refuse_overspending(1)
        steps = math.ceil(self.steps / client.rounds)

        def gradient(model: Model, batch: Batch, generator: torch.Generator) -> None:
            if batch.record_loss:
                raise Refusal("private_head has a loss of its own, which no other defense can change.")
            # Booked first: a crash may then overstate epsilon, but never understate it.
            budget.spend_step()
            mechanism, head = Mechanism(noise, generator), getattr(model, "classifier", None)
            if isinstance(head, Head):
                features = features_of(model, batch, agreed, self._state)
                change = descend(head, features, mechanism, steps, client, self._state)
                head.linear.weight.grad, head.linear.bias.grad = (-each for each in change)
            else:
                # The canaries have weights of their own, and pass through the same releases.
                mean_release(model, batch, mechanism, step_shares(steps))

        # A step of 1 along this gradient leads to the head that the client has trained.
        return training.replace(
            batch_size=client.people,
            by_person=True,
            sampling="poisson",
            steps=1,
            optimizer="sgd",
            lr=1.0,
            weight_decay=None,
            max_grad_norm=0,
            lr_scheduler_type="constant",
            warmup_steps=0,
            dropout=0.0,
            gradient=gradient,
            published={**training.published, "noise_multiplier": noise},
        )

    def state_dict(self) -> Tensors:
        return self._state

    def load_state_dict(self, state: Tensors) -> None:
        self._state = dict(state)

    def allow_for(self, view: View) -> View:
        if view.model is None:
            return view
        return view.replace(contributions=functools.partial(HeadContributions, view.model))

    def linearise(self, signal: Signal, generator: torch.Generator) -> Signal | None:  # type: ignore[override]
        return None
