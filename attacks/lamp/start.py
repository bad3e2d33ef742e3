"""LAMP's start: the best of many random draws, and then of many orders of that draw."""

from collections.abc import Callable

import torch

from attacks._engine.case import Case
from attacks._engine.engine import Matcher
from attacks._engine.guess import Guess
from fedsim import AttackContext


def best_start(
    matcher: Matcher,
    case: Case,
    draws: int,
    permutations: int,
    norm: float,
    generator: torch.Generator,
    context: AttackContext,
) -> Guess:
    at_once = matcher.stack_size(case.blank, with_grad=False)

    def best_of(count: int, make: Callable[[int], Guess], best: tuple[float, Guess]) -> tuple[float, Guess]:
        for done in range(0, count, at_once):
            guesses = make(min(at_once, count - done))
            value, row = matcher.distances([case.problem] * guesses.size, guesses).min(0)
            if float(value) < best[0]:
                best = float(value), guesses.rows(slice(int(row), int(row) + 1))
            if context.out_of_time():
                break
        return best

    best = best_of(draws, lambda count: case.random_guesses(count, generator, norm), (torch.inf, case.blank))
    drawn = best[1]

    def shuffled(count: int) -> Guess:
        embeddings = drawn.embeddings.repeat(count, 1, 1, 1)
        for guess in embeddings:
            for record, length in zip(guess, case.problem.frame.lengths, strict=True):
                record[1 : length - 1] = record[1 + torch.randperm(length - 2, generator=generator)]
        return drawn.repeated(count)._replace(embeddings=embeddings)

    return best_of(permutations, shuffled, best)[1]
