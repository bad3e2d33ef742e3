"""The pooler's inputs, one for each record, from the head's gradient."""

import numpy as np
import torch
from scipy.optimize import least_squares

from attacks._head import state_norm, trained_head
from attacks._tensor.moments import Recovery, row_span, tensor_attack
from attacks._tensor.network import ACTIVATIONS, Activation
from fedsim import NotApplicable, Tensors

_MOST_RECORDS = 16
_STARTS, _FIT_STEPS = 4, 40
_EXACT = 1e-4


def widened(weights: Tensors, units: int, generator: torch.Generator) -> Tensors:
    """With Gaussian units added to the pooler, which feed the first class and barely move its logit."""
    head = trained_head(weights)
    if head.norm:
        raise NotApplicable("this model's head has a norm, which would mix the added units. Set `units: 0`.")
    hidden, output = weights[f"{head.hidden}.weight"], weights[f"{head.output}.weight"]
    rows = torch.randn(units, hidden.shape[1], generator=generator) / state_norm(weights)
    columns = output.new_zeros(len(output), units)
    columns[0] = 1 / units
    return {
        **weights,
        f"{head.hidden}.weight": torch.cat([hidden, rows.to(hidden)]),
        f"{head.hidden}.bias": torch.nn.functional.pad(weights[f"{head.hidden}.bias"], (0, units)),
        f"{head.output}.weight": torch.cat([output, columns], 1),
    }


def recover_features(weights: Tensors, gradient: Tensors, records: int, seed: int = 0) -> Recovery:
    """From an honest pooler, their span. From a widened one, each by itself, up to its sign."""
    head = trained_head(gradient)
    inner = gradient[f"{head.hidden}.weight"].double()
    size = inner.shape[1]
    if not 0 < records <= _MOST_RECORDS or not inner.any():
        raise NotApplicable(f"it takes 1 to {_MOST_RECORDS} records, and a pooler gradient that is not zero.")
    span = row_span(inner, records)
    if records == 1 or len(inner) == size:
        return Recovery("inputs" if records == 1 else "span", span)
    rows = weights[f"{head.hidden}.weight"][size:].double()
    rows, outer = rows / rows.std(), gradient[f"{head.output}.weight"][0, size:].double()
    activation, points, fits = ACTIVATIONS[head.activation], rows @ span.T, []
    # The moments only start the fit: records' states are close to parallel, and their lengths unknown.
    start = tensor_attack(rows, outer, activation, records, span, seed).vectors @ span.T
    generator = torch.Generator().manual_seed(seed)
    for attempt in range(_STARTS):
        nudge = 0.2 * bool(attempt) * torch.randn(start.shape, generator=generator).double()
        fits.append(_refined(points, outer / outer.norm(), activation, start + nudge))
        if fits[-1][0] < _EXACT:
            break
    return Recovery(
        "inputs", torch.nn.functional.normalize(min(fits, key=lambda fit: fit[0])[1] @ span, dim=1)
    )


def _refined(
    points: torch.Tensor, values: torch.Tensor, activation: Activation, start: torch.Tensor
) -> tuple[float, torch.Tensor]:
    """Least squares over the inputs, with each one's factor solved for (Kaufman's variable projection)."""

    def parts(flat: np.ndarray) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        before = points @ torch.from_numpy(flat).view(start.shape).T
        hidden, derivatives = torch.func.jvp(activation, (before,), (torch.ones_like(before),))[:2]
        return hidden, derivatives, torch.linalg.pinv(hidden)

    def residual(flat: np.ndarray) -> np.ndarray:
        hidden, _, inverse = parts(flat)
        return (hidden @ (inverse @ values) - values).numpy()

    def jacobian(flat: np.ndarray) -> np.ndarray:
        hidden, derivatives, inverse = parts(flat)
        columns = ((derivatives * (inverse @ values))[:, :, None] * points[:, None]).flatten(1)
        return (columns - hidden @ (inverse @ columns)).numpy()

    fit = least_squares(residual, start.flatten().numpy(), jacobian, max_nfev=_FIT_STEPS, gtol=1e-12)
    return float(np.linalg.norm(fit.fun)), torch.from_numpy(fit.x).view(start.shape)
