"""One step's gradient: Opacus clips each record's and sums them, and noise is added."""

import warnings

import numpy as np
import torch
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer

from fedsim.base.seeds import secure_rng_from
from fedsim.models import Model, trained_tensors
from fedsim.training.batches import Batch

# Each record's gradient is as large as the model, so a batch goes through in parts of at most this.
_PER_RECORD_GRADIENT_BYTES = 2 << 30
_MOST_RECORDS_AT_ONCE = 8


def private_gradient(
    model: Model, batch: Batch, max_norm: float, noise: float, expected_size: int, generator: torch.Generator
) -> None:
    """Set `.grad` to the noisy sum over `expected_size`. An empty batch gives pure noise."""
    tensors = list(trained_tensors(model).values())
    fitting = _PER_RECORD_GRADIENT_BYTES // sum(tensor.nbytes for tensor in tensors)
    at_once = max(1, min(_MOST_RECORDS_AT_ONCE, fitting))
    hooked = GradSampleModule(model, loss_reduction="sum")
    optimizer = DPOptimizer(
        torch.optim.SGD(tensors, lr=0),
        noise_multiplier=0,
        max_grad_norm=max_norm,
        expected_batch_size=None,
        loss_reduction="sum",
    )
    try:
        for tensor in tensors:
            tensor.summed_grad = torch.zeros_like(tensor)  # type: ignore[attr-defined]
        for start in range(0, len(batch), at_once):
            with warnings.catch_warnings():
                # torch remarks that token ids have no gradient.
                warnings.filterwarnings("ignore", "Full backward hook is firing")
                batch[start : start + at_once].record_losses(model).sum().backward()
            optimizer.clip_and_accumulate()
            for tensor in tensors:
                tensor.grad = tensor.grad_sample = None  # type: ignore[attr-defined]
        # Opacus would draw from torch's generator, whose state can be worked out from rows of pure noise.
        rng = secure_rng_from(generator)
        for tensor in tensors:
            normal = torch.from_numpy(rng.standard_normal(tuple(tensor.shape), dtype=np.float32)).to(tensor)
            summed = tensor.summed_grad  # type: ignore[attr-defined]
            tensor.grad = summed.add_(normal, alpha=noise * max_norm).div_(expected_size)
    finally:
        hooked.to_standard_module()
        for tensor in tensors:
            vars(tensor).pop("summed_grad", None)
