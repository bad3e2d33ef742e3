"""A client's whole round to first order: its local steps, and then its defenses."""

import functools
import math
from collections.abc import Sequence

import torch

from fedsim.attack.base import NotApplicable
from fedsim.base.seeds import derive_seed, seeded
from fedsim.base.tensors import Tensors
from fedsim.data.encoding import IGNORED
from fedsim.defense.agreed import AgreedModel
from fedsim.defense.base import Defense, overrides
from fedsim.defense.signal import Signal
from fedsim.fisher.probes import Linearised, draw_probe, in_parts
from fedsim.models import Model, trained_tensors
from fedsim.training.batches import Batch
from fedsim.training.local import micro_batches
from fedsim.training.settings import Training

# A second backward pass holds about four times the activations of a first.
_TOKENS_AT_ONCE = 256


def mean_gradient(
    model: Model, batches: Sequence[Batch], training: Training, probes: torch.Generator, seed: int
) -> Signal:
    """The mean of the local steps' gradients, differentiated through them. `seed` sets dropout."""
    several = len(batches) > 1
    if training.optimizer != "sgd" and (several or training.upload == "weights"):
        raise NotApplicable("the bound follows local steps of SGD only.")
    if several and training.proximal_mu:
        raise NotApplicable("the bound does not follow FedProx's local steps.")
    if training.decay_rate and (several or training.upload == "weights"):
        raise NotApplicable("the bound does not follow weight decay.")
    with training.applied_to(model), seeded(seed), torch.no_grad():
        tensors = trained_tensors(model)
        start = {name: tensor.clone() for name, tensor in tensors.items()} if several else {}
        zeros = {name: tensor.new_zeros(()).expand_as(tensor) for name, tensor in tensors.items()}
        total, drift = Signal(zeros, zeros, training=training), None
        for batch, rate in zip(batches, training.replace(steps=len(batches)).rates(), strict=True):
            if step := _step(model, batch, training, probes, drift):
                total = total.plus(step.scaled(rate / training.lr))
            if several:
                for name, tensor in tensors.items():
                    tensor.copy_(start[name] - training.lr * total.update[name])
                drift = {name: -training.lr * change for name, change in total.change.items()}
        for name, tensor in start.items():
            tensors[name].copy_(tensor)
    return total.scaled(1 / len(batches))


def _step(
    model: Model, batch: Batch, training: Training, probes: torch.Generator, drift: Tensors | None
) -> Signal | None:
    def signal_of(part: Batch) -> Signal:
        linear = Linearised(model, part)
        return Signal(linear.gradient, linear.along(draw_probe(model, part, probes), drift))

    total = None
    if max_norm := training.published.get("max_grad_norm"):
        for rows in batch.rows_by_person() if training.by_person else ([row] for row in range(len(batch))):
            own = functools.reduce(Signal.plus, (signal_of(batch[[row]]) for row in rows))
            total = own.clipped(max_norm).scaled(1 / training.batch_size).plus(total)
        return total
    for micro_batch, factor in micro_batches(batch, training):
        targets = max(1, int((micro_batch.labels != IGNORED).sum()))
        for part in in_parts(micro_batch, max(1, _TOKENS_AT_ONCE // micro_batch.ids.shape[1])):
            total = signal_of(part).scaled(factor * int((part.labels != IGNORED).sum()) / targets).plus(total)
    return total.clipped(training.max_grad_norm) if total and training.max_grad_norm else total


def as_sent(
    gradient: Signal, defenses: Sequence[tuple[str, object]], model: AgreedModel | None, seed: int
) -> Signal:
    """`seed` sets any random masks, which must be the same for every probe."""
    training, generator = gradient.training, torch.Generator().manual_seed(derive_seed(seed, "masks"))

    def through(signal: Signal, on_the_way_out: bool) -> Signal:
        for name, defense in defenses:
            if isinstance(defense, Defense) and overrides(defense, "protect") != on_the_way_out:
                continue
            after = defense.linearise(signal, generator) if isinstance(defense, Defense) else None
            if after is None:
                raise NotApplicable(f"the bound does not cover the defense '{name}' as it ran.")
            signal = after
        return signal

    on_cpu = (
        {name: tensor.cpu() for name, tensor in part.items()} for part in (gradient.update, gradient.change)
    )
    signal = through(
        gradient.replace(**dict(zip(("update", "change"), on_cpu, strict=True)), model=model), False
    )
    return through(
        signal.scaled(-math.fsum(training.rates())) if training.upload == "weights" else signal, True
    )


def fisher_trace(signal: Signal, assumed_noise: float) -> float:
    """One probe's estimate. It is infinite where an entry that moves has no noise."""
    total = 0.0
    for name, change in signal.change.items():
        variance = torch.as_tensor(signal.variance.get(name, 0.0), dtype=torch.float64)
        ratios = change.double().square() / torch.where(variance > 0, variance, assumed_noise**2)
        total += float(ratios.masked_fill(change == 0, 0).sum())
    return total
