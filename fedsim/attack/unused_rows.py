"""Rows of an embedding table that differ between two sets of weights, though no record used them.

Weight decay, of any strength, only moves an entry towards zero, and rounding moves it by at most half a
gap between floats. A gradient moves about half of a row's entries away from zero.
"""

import torch

# Decay that Adam scales up overshoots zero, so that a few tiny entries of an unused row may grow.
_SHRUNK_PER_GROWN = 8


def unused_rows(sent: torch.Tensor, reply: torch.Tensor) -> torch.Tensor:
    """True for each row in which hardly an entry grew by more than rounding explains."""
    sent, reply = narrowest(sent), narrowest(reply)
    growth = torch.where(sent == 0, reply.abs(), reply * sent.sign()).float() - sent.abs()

    def unused(gaps: torch.Tensor) -> torch.Tensor:
        moved = 2 * growth.abs() >= gaps
        grown, shrunk = ((moved & side).sum(1) for side in (growth > 0, growth < 0))
        return _SHRUNK_PER_GROWN * grown <= shrunk

    gaps = _gaps(reply, towards=0)
    # A client may have started from the rounded weights themselves. Any row that did not grow shows that.
    if reply.dtype == torch.float32 and ((rows := unused(gaps)) & sent.any(1)).any():
        return rows
    return unused(gaps + _gaps(sent, towards=torch.inf))


def _gaps(tensor: torch.Tensor, towards: float) -> torch.Tensor:
    """From each entry's size to the next float."""
    size = tensor.abs()
    return (size.nextafter(size.new_tensor(towards)) - size).abs().float()


def narrowest(tensor: torch.Tensor) -> torch.Tensor:
    """By its values, since NumPy, which carries Flower's arrays, has to widen bfloat16."""
    narrowed = (tensor.to(dtype) for dtype in (torch.bfloat16, torch.float16))
    return next((each for each in narrowed if torch.equal(each.to(tensor.dtype), tensor)), tensor.float())
