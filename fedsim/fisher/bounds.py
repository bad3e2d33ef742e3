"""The bounds themselves. Each is on the squared error, summed over all the unknown numbers."""

from collections.abc import Callable

import torch

from fedsim.base.errors import InputError

_MOST_ENTRIES = 1 << 27
_WORST_CONDITION = 1e13


def jacobian(observe: Callable[[torch.Tensor], torch.Tensor], inputs: torch.Tensor) -> torch.Tensor:
    """One row for each observed number, and one column for each of `inputs`."""
    rows = observe(inputs).numel()
    if rows * inputs.numel() > _MOST_ENTRIES:
        raise InputError(
            f"The exact bound needs a Jacobian of {rows:,} by {inputs.numel():,}, which is too large. "
            "Use a smaller model or batch, or the trace bound."
        )
    columns = torch.eye(inputs.numel(), dtype=inputs.dtype).view(-1, *inputs.shape)
    along = torch.vmap(
        lambda column: torch.func.jvp(observe, (inputs,), (column,))[1].flatten(), chunk_size=16
    )
    return along(columns).T


def fisher_information(matrix: torch.Tensor, deviation: float | torch.Tensor) -> torch.Tensor:
    """The information in a Jacobian whose rows are seen under independent Gaussian noise."""
    deviations = torch.as_tensor(deviation, dtype=torch.float64).reshape(-1, 1)
    if not (deviations > 0).all() or not matrix.isfinite().all():
        raise InputError(
            "Fisher information needs a finite Jacobian and noise above zero. Without noise the bound is 0."
        )
    whitened = matrix.double() / deviations
    return whitened.T @ whitened


def cramer_rao(information: torch.Tensor) -> float:
    """For an unbiased attacker."""
    values = torch.linalg.eigvalsh(information)
    if values[0] * _WORST_CONDITION <= values[-1]:
        raise InputError(
            "The Fisher information is singular: some change of the inputs leaves the update as it is, as"
            " under LayerNorm or with too few entries. Use the trace bound."
        )
    return float(values.reciprocal().sum())


def trace_bound(unknowns: int, trace: float) -> float:
    """Never above `cramer_rao`."""
    if not trace > 0:
        raise InputError("The update does not depend on the inputs, so only the Bayesian bound is finite.")
    return unknowns**2 / trace


def bayes_bound(unknowns: int, trace: float, prior_variance: float) -> float:
    """For any attacker, on inputs from a Gaussian prior with that variance on each number (van Trees)."""
    return unknowns**2 / (trace + unknowns / prior_variance)
