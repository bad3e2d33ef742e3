"""Distances and their gradients for stacks of guesses, in one pass through the model."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

from attacks._engine.distance import Gradients, distance
from attacks._engine.dropout import DropoutMasks
from attacks._engine.guess import Frame, Guess, fill, label_weights, training_loss
from attacks._engine.matmul import FixedMatrix
from attacks._engine.memory import guesses_at_once
from attacks._engine.rest import Rest
from attacks._engine.target import Problem, Target
from attacks._engine.target_stack import TargetStack
from fedsim import Block, Model, NotApplicable, family_of, is_out_of_memory, task_of

Call = tuple[str, nn.Module, torch.Tensor, torch.Tensor]


class Matcher:
    """Splits a stack to fit memory. Subclasses say how one part of it is measured."""

    def __init__(self, model: Model, dropout_rate: float | None) -> None:
        if (task := task_of(model)).is_self_supervised:
            raise NotApplicable(
                f"under {task.name} a label is any word of the vocabulary, and gradient matching learns"
                " labels only among a few classes. Try untangle."
            )
        if family_of(model.config).is_causal:
            raise NotApplicable("gradient matching covers encoders only. Try untangle.")
        if family_of(model.config).virtual_tokens(model):
            raise NotApplicable("gradient matching does not cover a learnt prompt or prefix. Try confirm.")
        self.model = model
        self.dropout = DropoutMasks(model, dropout_rate)
        self._limits: dict[tuple[int, int, bool], int] = {}

    def distances(self, problems: Sequence[Problem], guess: Guess) -> torch.Tensor:
        """`problems` has one entry a guess."""
        return self._in_parts(problems, guess, with_grad=False)[0]

    def value_and_grad(self, problems: Sequence[Problem], guess: Guess) -> tuple[torch.Tensor, Guess]:
        """The distances, and the gradient of each with respect to its guess."""
        values, grads = self._in_parts(problems, guess, with_grad=True)
        return values, grads[0] if len(grads) == 1 else Guess.stack(grads)

    def narrowed(self, problem: Problem, guess: Guess, record: int) -> tuple[Problem, Guess, int]:
        """What gives the same `distances` with least work, while only this record of one guess changes."""
        return problem, guess, record

    def stack_size(self, guess: Guess, with_grad: bool) -> int:
        if not family_of(self.model.config).has_batch_axis:
            # A layer without it would add up the gradients of all guesses.
            return 1
        key = (guess.embeddings.shape[1], guess.embeddings.shape[2], with_grad)
        if key not in self._limits:
            self._limits[key] = guesses_at_once(self.model, *key)
        return self._limits[key]

    def _measure(self, problems: Sequence[Problem], guess: Guess, with_grad: bool) -> torch.Tensor:
        raise NotImplementedError

    def _backward(self, values: torch.Tensor, guess: Guess) -> Guess:
        return Guess(*torch.autograd.grad(values.sum(), guess, materialize_grads=True))

    def _logits(self, frames: Sequence[Frame], guess: Guess) -> torch.Tensor:
        embeddings, attention = fill(frames, guess)
        family = family_of(self.model.config)
        inputs = family.inputs(self.model, attention)
        # Already in its additive form: transformers would look into a plain mask, and so wait for the GPU.
        if family.takes_additive_mask:
            lowest = embeddings.new_full((), torch.finfo(embeddings.dtype).min)
            inputs["attention_mask"] = (~attention)[:, None, None] * lowest
        with self.dropout.applied(guess.masks, attention.shape[1]):
            return task_of(self.model).class_logits(self.model(inputs_embeds=embeddings, **inputs).logits)

    @torch.enable_grad()
    def _in_parts(
        self, problems: Sequence[Problem], guess: Guess, with_grad: bool
    ) -> tuple[torch.Tensor, list[Guess]]:
        values, grads, start = [], [], 0
        while start < guess.size:
            rows = slice(start, min(guess.size, start + self.stack_size(guess, with_grad)))
            part = Guess(*(field.detach().requires_grad_(with_grad) for field in guess.rows(rows)))
            part.embeddings.requires_grad_()
            try:
                measured = self._measure(problems[rows], part, with_grad)
                grads += [self._backward(measured, part)] if with_grad else []
            except (RuntimeError, MemoryError) as error:
                if part.size == 1 or not is_out_of_memory(error):
                    raise
                self._limits[part.embeddings.shape[1], part.embeddings.shape[2], with_grad] = part.size // 2
                continue
            values.append(measured.detach())
            start = rows.stop
        return torch.cat(values), grads


@dataclass(frozen=True, eq=False)
class _OneRecord(Problem):
    rest: Rest
    labelled: torch.Tensor


class Engine(Matcher):
    """Takes the model over. No weight has a gradient: a layer's input and `grad_output` stand in for it."""

    def __init__(
        self, model: Model, dropout_rate: float | None = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__(model, dropout_rate)
        self._calls: list[Call] | None = None
        self._stacks: dict[tuple[Target, ...], TargetStack | None] = {}
        first_token_only = _read_at_first_token(model)
        for name, layer in model.named_modules():
            if isinstance(layer, nn.Linear):
                linear = functools.partial(FixedMatrix(layer.weight, dtype).linear, bias=layer.bias)
                short = functools.partial(_on_first_token, linear)
                layer.forward = short if name in first_token_only else linear  # type: ignore[method-assign]
            trained = any(tensor.requires_grad for tensor in layer.parameters(recurse=False))
            if not trained or layer is model.get_input_embeddings():
                continue
            if not isinstance(layer, nn.Linear | nn.LayerNorm | nn.Embedding):
                raise NotApplicable(f"gradient matching does not cover {name}, a {type(layer).__name__}.")
            layer.register_forward_hook(functools.partial(self._record, name))
        model.requires_grad_(False)

    def _record(
        self, name: str, layer: nn.Module, inputs: tuple[torch.Tensor, ...], output: torch.Tensor
    ) -> None:
        if self._calls is not None:
            self._calls.append(
                (name, layer, inputs[0], output if output.requires_grad else output.requires_grad_())
            )

    @torch.enable_grad()
    def narrowed(self, problem: Problem, guess: Guess, record: int) -> tuple[Problem, Guess, int]:
        target, frame = problem.target, problem.frame
        others = [each for each in range(len(frame.lengths)) if each != record]
        if not others or not Rest.can_hold(target):
            return problem, guess, record
        labelled, fixed = label_weights(guess).sum(), guess.of_records(others)
        fixed.embeddings.requires_grad_()
        rest = Rest(target, self._weight_gradients([frame.of_records(others)], fixed, False, labelled))
        return _OneRecord(target, frame.of_records([record]), rest, labelled), guess.of_records([record]), 0

    def _measure(self, problems: Sequence[Problem], guess: Guess, with_grad: bool) -> torch.Tensor:
        frames = [problem.frame for problem in problems]
        if isinstance(one := problems[0], _OneRecord):
            return one.rest.distances(self._weight_gradients(frames, guess, False, one.labelled))
        gradients = self._weight_gradients(frames, guess, with_grad)
        with torch.set_grad_enabled(with_grad):
            return self._distances(tuple(each.target for each in problems), gradients)

    def _weight_gradients(
        self, frames: Sequence[Frame], guess: Guess, with_grad: bool, labelled: torch.Tensor | None = None
    ) -> Gradients:
        if guess.masks.shape[-1]:
            # Finding the layout runs the model, which must not be recorded.
            self.dropout.layout(guess.embeddings.shape[2])
        calls = self._calls = []
        try:
            logits = self._logits(frames, guess)
        finally:
            self._calls = None
        loss = training_loss(frames, guess, logits, labelled).sum()
        outputs = [output for *_, output in calls]
        grad_outputs = torch.autograd.grad(loss, outputs, create_graph=with_grad, materialize_grads=True)
        with torch.set_grad_enabled(with_grad):
            return _gradients(calls, grad_outputs, guess.size, with_grad)

    def _distances(self, targets: tuple[Target, ...], gradients: Gradients) -> torch.Tensor:
        runs = [(target, len(list(run))) for target, run in itertools.groupby(targets)]
        if len(runs) == 1:
            return distance(targets[0], gradients)
        if targets not in self._stacks:
            self._stacks[targets] = TargetStack(targets) if TargetStack.can_hold(targets) else None
        if stack := self._stacks[targets]:
            return distance(stack, gradients)
        parts = gradients.split([count for _, count in runs])
        return torch.cat([distance(target, part) for (target, _), part in zip(runs, parts, strict=True)])


def _read_at_first_token(model: Model) -> set[str]:
    """A classifier reads only the first token, so the last layer needs just keys and values of the others."""
    family = family_of(model.config)
    if family.block is not Block or family.shares_layers or task_of(model).per_token:
        return set()
    depth = model.config.num_hidden_layers - 1

    def within(path: str) -> set[str]:
        return {name for name, _ in model.get_submodule(path).named_modules(prefix=path)}

    return (
        within(family.layer_path(depth)) - within(family.layer(depth).key) - within(family.layer(depth).value)
    )


def _on_first_token(linear: Callable[[torch.Tensor], torch.Tensor], rows: torch.Tensor) -> torch.Tensor:
    return F.pad(linear(rows[:, :1]), (0, 0, 0, rows.shape[1] - 1))


def _gradients(
    calls: Sequence[Call], grad_outputs: Sequence[torch.Tensor], guesses: int, attached: bool
) -> Gradients:
    found = Gradients({}, {})

    def add_matrix(name: str, left: torch.Tensor, right: torch.Tensor) -> None:
        # A layer that runs twice, as ALBERT's do, has the tokens of both runs.
        if name in found.factors:
            left, right = (
                torch.cat(pair, 1) for pair in zip(found.factors[name], (left, right), strict=True)
            )
        found.factors[name] = left, right

    def add_vector(name: str, by_token: torch.Tensor) -> None:
        found.vectors[name] = (
            found.vectors[name] + by_token.sum(1) if name in found.vectors else by_token.sum(1)
        )

    for (name, layer, given, _), grad_output in zip(calls, grad_outputs, strict=True):
        grad_output = grad_output.reshape(guesses, -1, grad_output.shape[-1])
        if isinstance(layer, nn.Embedding):
            rows = torch.arange(layer.num_embeddings, device=given.device)
            add_matrix(
                f"{name}.weight", (given.reshape(guesses, -1, 1) == rows).to(grad_output.dtype), grad_output
            )
            continue
        given = (given if attached else given.detach()).reshape(guesses, -1, given.shape[-1])
        if isinstance(layer, nn.LayerNorm):
            add_vector(
                f"{name}.weight", grad_output * F.layer_norm(given, layer.normalized_shape, eps=layer.eps)
            )
        else:
            add_matrix(f"{name}.weight", grad_output, given)
        add_vector(f"{name}.bias", grad_output)
    return found
