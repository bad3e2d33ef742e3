"""Tokens at their positions from LoRA's B gradient alone, as when A is frozen or B is still zero.

That gradient is the full one times A's transpose, so its columns are sums of output gradients. A query's is a
weighted sum of keys. So in each head of the first layer, the columns lie in the span of the batch's keys,
and each key depends on one word and one position. They are found by forward-backward greedy selection
(Zhang, 2008), while they are fewer than a head is wide.
"""

from typing import NamedTuple

import torch

from attacks._engine.lora import lora_b
from attacks._engine.matmul import inner_products
from attacks.untangle.anchors.equation import whitener
from attacks.untangle.certify import Recovered, uncertified
from attacks.untangle.gradients import Gradients
from fedsim import AttackContext

# Shares of a head's energy: what rounding leaves of it, and the ridge on its residual.
_TOLERANCE, _RIDGE = 1e-9, 1e-3
# After each scan of all words at all positions, so many cells are added from so many of the best.
_ADDED, _SHORTLIST = 6, 1024
# A cell goes again if it explains less than this share of what the last one to come did.
_BACKWARD_SHARE = 0.8


class Cell(NamedTuple):
    word: int
    # A row of the positions, which has each position once for each segment.
    place: int


def read_key_spans(gradients: Gradients, records: int, context: AttackContext) -> list[Recovered] | None:
    """None where the update has no such gradient, or a distorted one."""
    encoder, view, layer = gradients.encoder, gradients.view, gradients.encoder.layers[0]
    name = lora_b(encoder.name_of(layer.query))
    gradient = view.update.get(name)
    is_plain = encoder.has_positions and not encoder.shares_layers and not view.imitate
    if gradient is None or not is_plain or name in view.known or not gradient.any():
        return None
    columns = layer.split(gradient.T.to(encoder.device))
    longest = min(view.training.max_length, columns.shape[2], len(encoder.position_rows))
    if 2 * records >= columns.shape[2]:
        return None
    selection = _Selection(columns, encoder.keys_of(encoder.words), encoder.keys_of(encoder.places(longest)))
    for _ in range(columns.shape[2] // _ADDED * 2):
        if selection.is_exact or selection.is_full or context.out_of_time():
            break
        selection.extend()
    return _records(selection, records, longest)


def _records(selection: "_Selection", records: int, longest: int) -> list[Recovered]:
    """Each position's most telling words, one to a record. Nothing says which record has which."""
    found: list[dict[int, int]] = [{} for _ in range(records)]
    for cell in selection.telling():
        if free := [record for record in found if cell.place % longest not in record]:
            free[0][cell.place % longest] = cell.word
    confidence = float(selection.is_exact and records == 1)
    return [uncertified([record[at] for at in sorted(record)], confidence) for record in found if record]


class _Selection:
    """Tensors have the axes (head, column or cell, width). A cell's worth is the fall in the log determinant
    of each head's residual, so that loud heads and tokens count no more than the others.
    """

    def __init__(self, columns: torch.Tensor, words: torch.Tensor, places: torch.Tensor) -> None:
        white = whitener(words, places)
        self._words, self._places, columns = words @ white, places @ white, (columns @ white).double()
        self._columns = columns / columns.norm(dim=(1, 2), keepdim=True).clamp_min(1e-300)
        self._fit([])

    @property
    def is_exact(self) -> bool:
        return bool(self._residual.square().sum((1, 2)).median() < _TOLERANCE)

    @property
    def is_full(self) -> bool:
        """With fewer free dimensions, any key would seem to explain the rest."""
        return len(self._cells) >= 7 * self._columns.shape[2] // 8

    def extend(self) -> None:
        shortlist = self._scan()
        for _ in range(_ADDED):
            if self.is_exact or self.is_full:
                return
            keys = self._keys(shortlist)
            keys -= keys @ self._basis @ self._basis.mT
            shares = (keys @ self._directions.mT).square().sum(2) / (keys.square().sum(2) + _TOLERANCE)
            gain, best = _worth(shares).sum(0).max(0)
            self._fit([*self._cells, shortlist.pop(int(best))])
            while len(self._cells) > 1 and (losses := self._losses()[:-1]).min() < _BACKWARD_SHARE * gain:
                self._fit([cell for at, cell in enumerate(self._cells) if at != losses.argmin()])

    def telling(self) -> list[Cell]:
        """The most telling first. In an exact fit, a cell that explains nothing is left out."""
        losses = self._losses() if self._cells else torch.empty(0)
        least = len(self._columns) * self.is_exact
        return [self._cells[at] for at in losses.argsort(descending=True).tolist() if losses[at] > least]

    def _scan(self) -> list[Cell]:
        gains = self._words.new_zeros(self._words.shape[1], self._places.shape[1])
        heads = zip(self._words, self._places, self._basis.float(), self._directions.float(), strict=True)
        for words, places, basis, directions in heads:
            outside = torch.linalg.qr(basis, mode="complete").Q[:, basis.shape[1] :].T
            along, whole = (_squared_sums(words, places, each) for each in (directions, outside))
            gains += _worth(along.div_(whole.add_(1e-4 * whole.mean())))
        best = gains.flatten().topk(min(_SHORTLIST, gains.numel())).indices.tolist()
        return [Cell(*divmod(index, gains.shape[1])) for index in best]

    def _keys(self, cells: list[Cell]) -> torch.Tensor:
        words = self._words[:, [cell.word for cell in cells]].double()
        return words + self._places[:, [cell.place for cell in cells]]

    def _fit(self, cells: list[Cell]) -> None:
        self._cells = cells
        self._basis, self._triangle = torch.linalg.qr(self._keys(cells).mT)
        self._residual = self._columns - self._columns @ self._basis @ self._basis.mT
        gram = self._residual @ self._residual.mT
        diagonal = gram.diagonal(dim1=1, dim2=2)
        diagonal += _RIDGE * diagonal.mean(1, keepdim=True) + _TOLERANCE
        self._root = torch.linalg.cholesky(gram)
        self._directions = torch.linalg.solve_triangular(self._root, self._residual, upper=False)

    def _losses(self) -> torch.Tensor:
        """What each cell is worth, given all the others."""
        duals = self._basis @ torch.linalg.pinv(self._triangle).mT
        own = self._columns @ (duals / duals.norm(dim=1, keepdim=True).clamp_min(1e-300))
        return torch.linalg.solve_triangular(self._root, own, upper=False).square().sum(1).log1p().sum(0)


def _squared_sums(words: torch.Tensor, places: torch.Tensor, directions: torch.Tensor) -> torch.Tensor:
    """The squared length of each word plus each place, along these directions."""
    left, right = inner_products(words, directions), places @ directions.T
    return (
        inner_products(left, 2 * right).add_(left.square().sum(1, keepdim=True)).add_(right.square().sum(1))
    )


def _worth(shares: torch.Tensor) -> torch.Tensor:
    return shares.clamp_(0, 1 - _RIDGE).neg_().log1p_().neg_()
