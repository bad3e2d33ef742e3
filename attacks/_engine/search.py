"""Adam on a stack of guesses, with one row for each restart of each case."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from attacks._engine.case import Case
from attacks._engine.engine import Matcher
from attacks._engine.guess import Guess
from attacks._engine.labels import fixed_labels
from fedsim import read_tensors, write_tensors

# For the labels, the record scales and the dropout masks.
_OTHER_RATES = (0.1, 0.03, 0.03)
# As a share of the distance of a zero gradient. Rounding leaves about 1e-6, and one wrong token far more.
_SOLVED = 1e-5
_SECONDS_BETWEEN_CHECKPOINTS = 60

Penalty = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


class Search:
    def __init__(
        self, matcher: Matcher, rows: Sequence[Case], start: Guess, lr: float, penalty: Penalty | None
    ) -> None:
        self.matcher, self.rows, self.penalty = matcher, rows, penalty
        self.problems = [case.problem for case in rows]
        self.guess = Guess(*(field.clone() for field in start))
        self.best = Guess(*(field.clone() for field in start))
        self.best_distance = start.embeddings.new_full((start.size,), torch.inf)
        self.steps = 0
        # For each case that is solved: its text, and the step at which it was.
        self.solved: dict[int, tuple[list[list[int]], int]] = {}
        self._rates = (lr, *_OTHER_RATES)
        self._optimizer = torch.optim.Adam([{"params": [field]} for field in self.guess], fused=True)
        self._is_text = torch.stack([problem.frame.is_text for problem in self.problems])
        width = start.embeddings.shape[2]
        self._ceilings = matcher.dropout.ceilings(width) if start.masks.shape[-1] else None
        self._saved_at = time.monotonic()

    def step(self, decay: float) -> None:
        """Reads no value back from the device, so a GPU is never waited for."""
        distances, grads = self.matcher.value_and_grad(self.problems, self.guess)
        self._keep_if_better(distances)
        if self.penalty:
            with torch.enable_grad():
                embeddings = self.guess.embeddings.detach().requires_grad_()
                grads.embeddings.add_(
                    *torch.autograd.grad(self.penalty(embeddings, self._is_text).sum(), embeddings)
                )
        for group, rate, field, grad in zip(
            self._optimizer.param_groups, self._rates, self.guess, grads, strict=True
        ):
            group["lr"] = rate * decay
            field.grad = grad.contiguous() if field.numel() else None
        self._optimizer.step()
        if self._ceilings is not None:
            self.guess.masks.clamp_(min=0).clamp_(max=self._ceilings)
        self.steps += 1

    def return_to_best(self) -> None:
        self._keep_if_better(self.matcher.distances(self.problems, self.guess))
        for field, best in zip(self.guess, self.best, strict=True):
            field.copy_(best)

    def reorder(self, row: int, record: int, order: torch.Tensor) -> None:
        """Move a record's tokens, and Adam's memory of them. What was best before no longer competes."""
        moving = [
            self.guess.embeddings,
            *([self.guess.labels] if self.rows[row].labels_follow_tokens else []),
        ]
        for field in moving:
            moments = [value for value in self._optimizer.state[field].values() if value.dim()]
            for tensor in (field, *moments):
                tensor[row, record] = tensor[row, record, order]
        self.best_distance[row] = torch.inf

    def unsolved_rows(self) -> list[int]:
        return [row for row, case in enumerate(self.rows) if case.seed not in self.solved]

    def check_decoded(self) -> None:
        """Mark the cases whose decoded text already reproduces the gradient."""
        if self._ceilings is not None:
            return
        tokens = torch.stack(
            [case.decoder.nearest(row) for case, row in zip(self.rows, self.guess.embeddings, strict=True)]
        )
        labels = fixed_labels(self.guess.labels.argmax(-1), self.guess.labels.shape[-1] - 1)
        decoded = self.guess._replace(
            embeddings=self.rows[0].decoder.table[tokens], labels=labels.to(self.guess.labels)
        )
        for row, left in enumerate(self.matcher.distances(self.problems, decoded).tolist()):
            case = self.rows[row]
            target = case.problem.target
            if target.never_negative and left <= _SOLVED * target.full_distance:
                text = case.decoder.records(decoded.embeddings[row], case.problem.frame)
                self.solved.setdefault(case.seed, (text, self.steps))

    def save(self, path: Path, only_if_due: bool = False) -> None:
        if only_if_due and time.monotonic() - self._saved_at < _SECONDS_BETWEEN_CHECKPOINTS:
            return
        tensors = {"steps": torch.tensor(self.steps), "best_distance": self.best_distance}
        for name, field, best in zip(Guess._fields, self.guess, self.best, strict=True):
            tensors |= {f"guess.{name}": field, f"best.{name}": best}
            tensors |= {f"adam.{name}.{key}": value for key, value in self._optimizer.state[field].items()}
        for seed, (text, steps) in self.solved.items():
            tensors[f"solved.{seed}"] = torch.tensor([steps, *(token for record in text for token in record)])
        write_tensors(path, tensors)
        self._saved_at = time.monotonic()

    def restore(self, path: Path) -> None:
        device = self.best_distance.device
        tensors = {name: tensor.to(device, copy=True) for name, tensor in read_tensors(path).items()}
        self.steps, self.best_distance = int(tensors["steps"]), tensors["best_distance"]
        for name, field, best in zip(Guess._fields, self.guess, self.best, strict=True):
            field.copy_(tensors[f"guess.{name}"])
            best.copy_(tensors[f"best.{name}"])
            prefix = f"adam.{name}."
            state = {
                key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)
            }
            self._optimizer.state[field].update(state)
        for case in self.rows:
            if (stored := tensors.get(f"solved.{case.seed}")) is not None:
                records = stored[1:].split([length - 2 for length in case.problem.frame.lengths])
                self.solved[case.seed] = [record.tolist() for record in records], int(stored[0])

    def _keep_if_better(self, distances: torch.Tensor) -> None:
        better = distances < self.best_distance
        self.best_distance = torch.where(better, distances, self.best_distance)
        for best, field in zip(self.best, self.guess, strict=True):
            torch.where(better.view(-1, *[1] * (field.dim() - 1)), field, best, out=best)
