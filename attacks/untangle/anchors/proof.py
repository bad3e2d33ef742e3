"""Certificates from anchors, which do not depend on the number of records."""

import torch

from attacks.untangle.anchors.equation import Anchors, Equation, Keys, fitted

# A true record leaves about 1e-6 of an anchor's gradient unexplained, and a wrong one more than 1e-3.
_EXACT, _CLEARLY_WORSE = 1e-4, 20.0


def errors(equation: Equation, anchors: Anchors, rows: torch.Tensor) -> torch.Tensor:
    """The share of each anchor's query gradient that a record of these tokens leaves unexplained."""
    return _errors(equation, anchors, equation.keys(rows, torch.arange(len(rows), device=rows.device)))


def proves(equation: Equation, anchors: Anchors, rows: torch.Tensor) -> bool:
    """Attention may all but ignore a token, so every swap of two neighbours must also fit clearly worse."""
    anchors, count = anchors.within(rows), len(rows)
    if not len(anchors.rows):
        return False
    own = errors(equation, anchors, rows)
    exact = ((own < _EXACT) & anchors.query_grads.any(2).all(0)).nonzero()[:, 0]
    if not len(exact):
        return False
    anchors, places = anchors.select(exact), torch.arange(count, device=rows.device)
    # At each place: its own token, the next one, and the one before.
    keys = equation.keys(torch.cat([rows, rows.roll(-1), rows.roll(1)]), places.repeat(3))
    for place in (rows[1:-1] != rows[2:]).nonzero()[:, 0] + 1:
        swapped = keys.select(places + count * (places == place) + 2 * count * (places == place + 1))
        if not (_errors(equation, anchors, swapped) > _CLEARLY_WORSE * own[exact]).any():
            return False
    return True


def _errors(equation: Equation, anchors: Anchors, keys: Keys) -> torch.Tensor:
    odds = equation.odds(anchors, keys)
    prediction = fitted(anchors, odds / odds.sum(2, keepdim=True), keys, caution=0)[1]
    return (anchors.query_grads - prediction).norm(dim=(0, 2))
