"""Certificates from anchors, which do not depend on the number of records."""

import torch

from attacks.untangle.anchors.equation import Anchors, Equation, Keys, fitted
from attacks.untangle.certify import CERTIFICATE_MARGIN

# A true record leaves about 1e-6 of an anchor's gradient unexplained, and a wrong one more than 1e-3.
_TOLERANCE = 1e-4


def errors(equation: Equation, anchors: Anchors, rows: torch.Tensor) -> torch.Tensor:
    """The share of each anchor's query gradient that a record of these tokens leaves unexplained."""
    return _errors(equation, anchors, equation.keys(rows, torch.arange(len(rows), device=rows.device)))


def proves(equation: Equation, anchors: Anchors, rows: torch.Tensor) -> bool:
    """Attention may all but ignore a token or its place. So the record must fit clearly worse without any
    one of its tokens, and with any two neighbours swapped.
    """
    anchors, count = anchors.within(rows), len(rows)
    if not len(anchors.rows):
        return False
    misfit = errors(equation, anchors, rows)
    exact = ((misfit < _TOLERANCE) & anchors.query_grads.any(2).all(0)).nonzero()[:, 0]
    if not len(exact):
        return False
    anchors, places = anchors.select(exact), torch.arange(count, device=rows.device)
    # At each place: its own token, the next one, and the one before.
    keys = equation.keys(torch.cat([rows, rows.roll(-1), rows.roll(1)]), places.repeat(3))
    swapped = [
        places + count * (places == place) + 2 * count * (places == place + 1)
        for place in (rows[1:-1] != rows[2:]).nonzero()[:, 0] + 1
    ]
    worse = (CERTIFICATE_MARGIN * misfit[exact]).clamp_min(_TOLERANCE)
    return all(
        (_errors(equation, anchors, keys.select(changed)) > worse).any()
        for changed in (*(places[places != place] for place in places[1:]), *swapped)
    )


def _errors(equation: Equation, anchors: Anchors, keys: Keys) -> torch.Tensor:
    odds = equation.odds(anchors, keys)
    prediction = fitted(anchors, odds / odds.sum(2, keepdim=True), keys, shrinkage=0)[1]
    return (anchors.query_grads - prediction).norm(dim=(0, 2))
