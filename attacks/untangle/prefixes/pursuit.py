"""Which candidates make up a gradient, where they outnumber its rank or lie only near its span.

This is rank-aware order recursive matching pursuit (Davies and Eldar, 2012). Each pick is projected out of
the gradient and of the other candidates. Near copies of it then stop fitting, and the span has room for more.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from attacks._engine.matmul import inner_products
from attacks.untangle.certify import SPAN_TOLERANCE
from attacks.untangle.gradients import Gradients, row_space
from attacks.untangle.spans import FEATURE_FLOOR

# As a share of the mean variance.
_DAMPING = 0.01
_SKETCH_WIDTH = 128
# Dimensions that stay free. Without any, whatever was picked would explain the gradient.
_MIN_FREE = 16
# As shares of a gradient's norm: its rounding errors, and the most noise under which a fit proves anything.
_ROUNDING, _MOST_NOISE = 1e-5, 1e-3
# Picks are made together while they lie this near the span, or fit about as well as the first: up to its
# misfit to this power.
_NEAR, _AS_GOOD = 0.02, 0.9
_FINALISTS, _MOST_PICKS = 128, 16
# Once the gradient is explained, true picks are tens of times stronger than this.
CLEARLY_TRUE = 5.0
_TINY = 1e-30


class _Layer:
    """In coordinates in which typical candidates have equal variance in every direction."""

    def __init__(self, gradients: Gradients, layers: list[nn.Module], typical: Tensor) -> None:
        scale = 1 / (typical.square().mean(0).sqrt() + FEATURE_FLOOR * typical.std())
        scaled = (typical * scale).T
        moments = inner_products(scaled, scaled).double()
        moments.diagonal().add_(_DAMPING * moments.diagonal().mean())
        whitener = torch.linalg.solve_triangular(
            torch.linalg.cholesky(moments), scale.double().diag(), upper=False
        )
        matrix, noise = gradients.of_inputs(layers)
        span = row_space(matrix, noise).directions @ whitener.T
        self.whitener, self.gradient = whitener.float(), (matrix @ whitener.T).float()
        self.noise = float(noise * len(matrix) ** 0.5 * whitener.norm() / self.gradient.norm())
        self.gradient /= self.gradient.norm()
        self.residual, self.picks = self.gradient.clone(), list[Tensor]()
        # Orthonormal: the span with the picks, and the picks alone. Each has random directions outside it.
        self.bases = [torch.linalg.qr(span.T).Q.T.float().contiguous(), self.gradient[:0]]
        sketch = torch.randn(_SKETCH_WIDTH, len(whitener)).to(self.gradient)
        self.sketches = [_outside(sketch, basis) for basis in self.bases]

    def add(self, whitened: Tensor, sides: Sequence[Tensor], place: int) -> None:
        """`sides` hold the candidates' parts outside each basis, and are kept so."""
        self.picks.append(whitened[place].clone())
        is_inside = sides[0][place].norm() < SPAN_TOLERANCE * sides[1][place].norm()
        for side in (1,) if is_inside else (0, 1):
            direction = F.normalize(_outside(sides[side][place, None], self.bases[side]), eps=_TINY)
            self.bases[side] = torch.cat([self.bases[side], direction])
            for rows in (sides[side], self.sketches[side]):
                rows.addmm_(rows @ direction.T, direction, alpha=-1)
        self.residual.addmm_(self.residual @ direction.T, direction, alpha=-1)


class Pursuit:
    """A candidate is given as its inputs to each of the layers."""

    def __init__(
        self, gradients: Gradients, layers: Sequence[list[nn.Module]], typical: Sequence[Tensor]
    ) -> None:
        self._layers = [_Layer(gradients, *each) for each in zip(layers, typical, strict=True)]

    @property
    def is_explained(self) -> bool:
        return all(
            each.noise < _MOST_NOISE and each.residual.norm() < _ROUNDING + each.noise
            for each in self._layers
        )

    def rank(self, candidates: Sequence[Tensor]) -> Tensor:
        """Their places, best first. It goes by random directions, which is rough and quick."""
        projections = (torch.cat(each.sketches) @ each.whitener for each in self._layers)
        return _misfits([each.chunk(2, 1) for each in map(inner_products, candidates, projections)]).argsort()

    def pick(self, candidates: Sequence[Tensor], ranking: Tensor) -> list[int]:
        """The places of the best few. None once there is no more to explain, or no room."""
        layers, finalists = self._layers, ranking[:_FINALISTS]
        whitened = [
            inner_products(rows[finalists], each.whitener)
            for rows, each in zip(candidates, layers, strict=True)
        ]
        parts = [
            [_outside(rows, basis) for basis in each.bases]
            for rows, each in zip(whitened, layers, strict=True)
        ]
        picks, limit = list[int](), _NEAR if self.is_explained else 1.0
        while len(picks) < min(_MOST_PICKS, len(finalists)) and self._has_room:
            misfits = _misfits(parts)
            # What the picks span has nothing left to fit with.
            misfits[parts[0][1].norm(dim=1) < _ROUNDING * whitened[0].norm(dim=1)] = torch.inf
            misfit, place = float(misfits.min()), int(misfits.argmin())
            if misfit >= limit:
                break
            limit = min(limit, max(_NEAR, misfit**_AS_GOOD))
            picks.append(place)
            for layer, rows, sides in zip(layers, whitened, parts, strict=True):
                layer.add(rows, sides, place)
        return finalists[picks].tolist()

    def strengths(self) -> Tensor:
        """What each pick alone explains, over what any direction would of the rest. A false one has 1."""
        found = []
        for layer in self._layers:
            duals = F.normalize(torch.linalg.pinv(torch.stack(layer.picks).double()), dim=0)
            free = layer.residual.shape[1] - len(layer.picks)
            usual = layer.residual.norm().clamp_min(_TINY) / free**0.5
            found.append((layer.gradient.double() @ duals).norm(dim=0) / usual)
        return torch.stack(found).clamp_min(_TINY).log().mean(0).exp()

    @property
    def _has_room(self) -> bool:
        return all(len(each.bases[0]) < len(each.whitener) - _MIN_FREE for each in self._layers)


def _outside(rows: Tensor, basis: Tensor) -> Tensor:
    """Twice, since once leaves rounding errors that are as large as a small rest."""
    for _ in range(2):
        rows = rows - rows @ basis.T @ basis
    return rows


def _misfits(parts: Sequence[Sequence[Tensor]]) -> Tensor:
    """The share of each candidate, less the picks, that lies outside the span: a mean over the layers."""
    shares = [left.norm(dim=1) / whole.norm(dim=1).clamp_min(_TINY) for left, whole in parts]
    return torch.stack(shares).clamp_min(_TINY).log().mean(0).exp()
