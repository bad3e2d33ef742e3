"""LAMP's discrete phase: try other orders of a record's tokens, and keep the best."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from attacks._engine.guess import Guess
from attacks._engine.search import Search
from attacks.lamp.language_model import LanguageModel
from fedsim import AttackContext, derive_seed

Order = tuple[int, ...]


def draw_move(tokens: int, rng: random.Random) -> Order:
    """A swap, a token or a span moved elsewhere, or a prefix moved to the end."""
    order = list(range(tokens))
    if tokens < 2:
        return tuple(order)
    kind = rng.choice(("swap", "token", "span", "prefix"))
    first, second = rng.sample(range(tokens), 2)
    if kind == "swap":
        order[first], order[second] = order[second], order[first]
    elif kind == "token":
        order.insert(second, order.pop(first))
    elif kind == "span":
        start, middle, end = sorted(rng.sample(range(tokens + 1), 3))
        order[start:end] = order[middle:end] + order[start:middle]
    else:
        cut = max(first, second)
        order = order[cut:] + order[:cut]
    return tuple(order)


class Reorderings:
    """The distances of one guess, with one of its records in other orders."""

    def __init__(self, search: Search, row: int, record: int) -> None:
        self.matcher, case = search.matcher, search.rows[row]
        self.problem, self.guess, self.record = self.matcher.narrowed(
            case.problem, search.guess.rows(slice(row, row + 1)), record
        )
        self.moving = ("embeddings", "labels") if case.labels_follow_tokens else ("embeddings",)
        self.at_once = self.matcher.stack_size(self.guess, with_grad=False)

    def distances(self, orders: Sequence[Order]) -> list[float]:
        positions, guesses = _positions(self.guess, orders), self.guess.repeated(len(orders))
        for name in self.moving:
            field = getattr(guesses, name).clone()
            field[:, self.record] = field[0, self.record][positions]
            guesses = guesses._replace(**{name: field})
        return self.matcher.distances([self.problem] * len(orders), guesses).tolist()


@dataclass(frozen=True)
class DiscretePhase:
    candidates: int
    prior: LanguageModel | None
    prior_weight: float
    decode: Callable[[Sequence[int]], str]
    context: AttackContext

    def run(self, search: Search) -> None:
        for row in search.unsolved_rows():
            case = search.rows[row]
            restart = sum(other is case for other in search.rows[:row])
            for record, length in enumerate(case.problem.frame.lengths):
                if self.context.out_of_time():
                    return
                rng = random.Random(derive_seed(case.seed, "moves", restart, search.steps, record))
                orders = [
                    tuple(range(length - 2)),
                    *(draw_move(length - 2, rng) for _ in range(self.candidates)),
                ]
                best = self.choose(search, row, record, orders)
                if best != orders[0]:
                    search.reorder(row, record, _positions(search.guess, [best])[0])

    def choose(self, search: Search, row: int, record: int, orders: Sequence[Order]) -> Order:
        """The order with the lowest distance plus prior. The first is the present one, and wins ties."""
        orders = list(dict.fromkeys(orders))
        priors, reorderings = self.priors(search, row, record, orders), Reorderings(search, row, record)
        lowest, best = priors[0] + reorderings.distances(orders[:1])[0], orders[0]
        waiting = sorted(range(1, len(orders)), key=priors.__getitem__)
        # A distance is not negative, so an order whose prior alone is too high need not be measured.
        floor = 0 if search.rows[row].problem.target.never_negative else -torch.inf
        while (
            waiting := [index for index in waiting if priors[index] + floor < lowest]
        ) and not self.context.out_of_time():
            tried, waiting = waiting[: reorderings.at_once], waiting[reorderings.at_once :]
            distances = reorderings.distances([orders[index] for index in tried])
            for index, distance in zip(tried, distances, strict=True):
                if priors[index] + distance < lowest:
                    lowest, best = priors[index] + distance, orders[index]
        return best

    def priors(self, search: Search, row: int, record: int, orders: Sequence[Order]) -> list[float]:
        if self.prior is None:
            return [0.0] * len(orders)
        tokens = search.rows[row].decoder.nearest(search.guess.embeddings[row, record, 1:]).tolist()
        texts = [self.decode([tokens[place] for place in order]) for order in orders]
        return [self.prior_weight * entropy for entropy in self.prior.cross_entropies(texts)]


def _positions(guess: Guess, orders: Sequence[Order]) -> torch.Tensor:
    """Orders of the text as orders of the whole row, in which [CLS], [SEP] and padding stay put."""
    width = guess.embeddings.shape[2]
    rows = [[0, *(place + 1 for place in order), *range(len(order) + 1, width)] for order in orders]
    return torch.tensor(rows, device=guess.embeddings.device)
