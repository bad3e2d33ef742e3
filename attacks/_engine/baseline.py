"""Gradient matching the plain way: the oracle of the tests, and the yardstick of `fedsim bench`.

As in LAMP's published loop, it takes one guess at a time, builds every weight's gradient with a graph, and
calls backward() on the distance, which also fills the weights' own `.grad`.
"""

from collections.abc import Sequence

import torch

from attacks._engine.engine import Matcher
from attacks._engine.guess import Guess, training_loss
from attacks._engine.target import Problem
from fedsim import trained_tensors


class Baseline(Matcher):
    def stack_size(self, guess: Guess, with_grad: bool) -> int:
        return 1

    def _measure(self, problems: Sequence[Problem], guess: Guess, with_grad: bool) -> torch.Tensor:
        (problem,) = problems
        target, trained = problem.target, trained_tensors(self.model)
        loss = training_loss([problem.frame], guess, self._logits([problem.frame], guess)).sum()
        built = torch.autograd.grad(loss, list(trained.values()), create_graph=with_grad, allow_unused=True)
        sent = {
            name: target.as_sent(name, gradient)
            for name, gradient in zip(trained, built, strict=True)
            if name in target.tensors
        }
        if target.norm is not None:
            scale = (
                target.norm
                / torch.stack([gradient.square().sum() for gradient in sent.values()]).sum().sqrt()
            )
            sent = {name: gradient * scale for name, gradient in sent.items()}
        total = loss.new_zeros(1)
        for name, gradient in sent.items():
            weights, captured = target.weights[name], target.tensors[name]
            if weights.cosine:
                norm = (gradient.square().sum() + 1e-24).sqrt()
                total = total + weights.constant - weights.cosine * (gradient * captured).sum() / norm
                continue
            residual = gradient - captured
            total = total + weights.squared * residual.square().sum()
            if weights.absolute:
                total = total + weights.absolute * residual.abs().sum()
        return total

    def _backward(self, values: torch.Tensor, guess: Guess) -> Guess:
        self.model.zero_grad()
        values.backward()
        return Guess(*(torch.zeros_like(field) if field.grad is None else field.grad for field in guess))
