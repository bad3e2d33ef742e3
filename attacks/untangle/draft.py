"""A guess at the batch: a flat list of slots, each with a token, a position and a record."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from scipy.optimize import linear_sum_assignment

from attacks.untangle.placement import Placement

_MAX_ASSIGNMENT = 10**7


class SpecialTokens(NamedTuple):
    """The tokens that open and close every record."""

    start: int
    end: int


class Draft(NamedTuple):
    """Every record has one slot at each position up to its last, which holds the end token."""

    tokens: torch.Tensor
    positions: torch.Tensor
    # The index of each slot's record.
    owners: torch.Tensor
    # Whether the slot's token is known to stand at its position.
    exact: torch.Tensor

    @property
    def size(self) -> int:
        return len(self.tokens)

    def select(self, index: torch.Tensor) -> "Draft":
        return Draft(*(field[index] for field in self))

    def records(self) -> list[torch.Tensor]:
        """Each record's slots, in order."""
        order = (self.owners * (self.positions.max() + 1) + self.positions).argsort()
        return list(order.split(self.owners.unique(return_counts=True)[1].tolist()))

    def texts(self) -> list[list[int]]:
        """The records' tokens, in an order that does not depend on their owners' numbers."""
        return sorted(self.tokens[slots].tolist() for slots in self.records())

    def same_record(self) -> torch.Tensor:
        return (self.owners[:, None] == self.owners).float()

    def any_record(self) -> torch.Tensor:
        """For each pair of slots, the probability of sharing a record if records are assigned at random."""
        counts = self.positions.bincount()
        affinity = 1 / counts[torch.minimum(self.positions[:, None], self.positions)]
        return affinity.masked_fill_(self.positions[:, None] == self.positions, 0).fill_diagonal_(1)


def first_draft(placement: Placement, special: SpecialTokens, sizes: Sequence[int]) -> Draft:
    """Each token once at its likeliest free position, then the likeliest repeats, in random records."""
    device, tokens = placement.tokens.device, placement.tokens
    rates = placement.rates / (1 + placement.rates)
    first = (
        torch.lerp(placement.probs, torch.ones_like(rates), rates)
        + placement.exact
        + 1e-9 * torch.rand_like(rates)
    )
    ordinary, end = (tokens != special.start) & (tokens != special.end), tokens.tolist().index(special.end)
    sure = _each_once(first, ordinary & placement.is_likeliest_form(), sizes)
    copies = torch.arange(sizes[0], device=device)[:, None]
    columns = [(tokens.new_full((sizes[0],), special.start), ordinary.new_ones(sizes[0]))]
    for position, (size, going_on) in enumerate(zip(sizes[1:], [*sizes[2:], 0], strict=True), 1):
        claims = rates[:, position] ** copies * first[:, position]
        claims[0] = sure[:, position]
        chosen = (claims * ordinary).flatten().topk(going_on).indices
        chosen = chosen[torch.randperm(going_on, device=device)]
        chosen = torch.cat([chosen, end + len(tokens) * torch.arange(size - going_on, device=device)])
        rows, first_copy = chosen % len(tokens), chosen < len(tokens)
        columns.append((tokens[rows], placement.exact[rows, position] & first_copy))
    drawn, exact = (torch.cat(field) for field in zip(*columns, strict=True))
    positions = torch.repeat_interleave(torch.tensor(sizes, device=device))
    return Draft(drawn, positions, torch.cat([torch.arange(size, device=device) for size in sizes]), exact)


def _each_once(odds: torch.Tensor, ordinary: torch.Tensor, sizes: Sequence[int]) -> torch.Tensor:
    """Every token occurs at least once, so an assignment gives each one position with top priority."""
    places = torch.repeat_interleave(torch.tensor([0, *sizes[2:]], device=odds.device))
    if len(odds) * len(places) > _MAX_ASSIGNMENT:
        return odds
    rows, columns = linear_sum_assignment(odds[ordinary][:, places].log().cpu().numpy(), maximize=True)
    return odds.index_put((ordinary.nonzero()[rows, 0], places[columns]), odds.max() + 1)
