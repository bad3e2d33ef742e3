"""What anyone with the final model and the public base sees, without knowing how it was trained."""

import functools
import math
from pathlib import Path

import torch

from fedsim.attack.observer import Change
from fedsim.base.plugins import short_name
from fedsim.base.tensors import Tensors
from fedsim.defense.view import View
from fedsim.models.families import family_among
from fedsim.models.names import is_adapter_tensor
from fedsim.store.attack_result import RELEASED
from fedsim.store.captures import Capture
from fedsim.store.sums import Sums, mean_capture
from fedsim.training.settings import Training

# Adam alone spreads up to this share of an update evenly over all directions, and it is no noise.
_EVEN_UNDER_ADAM = 0.6
# As a share of a tensor's largest entry. Means of equal weights drift by a few gaps between floats.
_ROUNDING = 16 * torch.finfo(torch.float32).eps
# So many matrices show the share of noise.
_SAMPLED_MATRICES = 12


class Released:
    """The final weights less the first. Every client's records are in it, and each client is tested alone."""

    name, label = RELEASED, "released"

    def changes(self, folder: Path, run_id: str | None) -> list[Change]:
        sums = Sums(folder)
        sums.check(run_id)
        if not any(stretch.end for stretch in sums.index.stretches):
            return []
        parts = [mean.capture for stretch in sums.index.stretches for mean in stretch.means.values()]
        tensors = tuple(dict.fromkeys(name for each in parts for name in each.tensors))

        def after() -> Tensors:
            last = sums.last_weights()
            return {name: last[name] for name in tensors}

        def before() -> Tensors:
            return public_start(sums.first_weights(), after())

        weights = Path(sums.index.stretches[0].start).name
        own = functools.partial(_of_a_client, parts, tensors=tensors, weights=weights)
        defenses = {client: each.defenses for each in parts for client in each.contributors}
        return [
            Change(own(client, rounds), before, after, defenses[client])
            for client, rounds in sums.index.sent.items()
        ]


def _of_a_client(
    parts: list[Capture], client: str, rounds: tuple[int, ...], tensors: tuple[str, ...], weights: str
) -> Capture:
    own = [each for each in parts if client in each.contributors]
    whole = mean_capture(own, [1 / len(own)] * len(own))
    return Capture(
        contributors=(client,),
        round=rounds[-1],
        rounds=rounds,
        # One step of 1 makes the view the plain difference of the weights.
        training=Training(upload="weights", lr=1, batch_size=1, max_length=whole.training.max_length),
        defenses=(),
        # Results name these, and attacks do not see them.
        uneven_defenses=(*(short_name(entry.name) for entry in whole.defenses), *whole.uneven_defenses),
        tensors=tensors,
        weights=weights,
        run_id=whole.run_id,
        half_precision=whole.half_precision,
        declared=True,
        weaknesses=whole.weaknesses if whole.declared else (),
    )


def public_start(first: Tensors, last: Tensors) -> Tensors:
    """The first weights, less those that were drawn at random. For these, the last are the best guess.

    Where nothing but a new head was trained, it is all there is, and its first weights are taken as zero.
    """
    family = family_among(last)

    def is_new_layer(name: str) -> bool:
        # transformers starts every bias at zero, and training leaves none there.
        bias = first.get(f"{name.rpartition('.')[0]}.bias")
        is_head = family.is_in_head(name) or not (family.is_in_encoder(name) or name == family.output_table)
        return is_head and not is_adapter_tensor(name) and (bias is None or not bias.any())

    def is_random_factor(name: str) -> bool:
        # A new adapter has one factor at zero, and the other at random.
        other = name.replace(".lora_A.", ".lora_B.").replace(".lora_embedding_B.", ".lora_embedding_A.")
        return other != name and other in first and not first[other].any()

    start = {}
    for name, tensor in last.items():
        moved = (tensor - first[name]).abs() > _ROUNDING * first[name].abs().max()
        if family.is_embedding_table(name):
            # Weight decay shrinks the rows of unused tokens too.
            grown = moved & ((tensor - first[name]) * first[name] >= 0)
            start[name] = first[name].where(grown.any(1, keepdim=True), tensor)
        else:
            start[name] = first[name] if moved.any() and not is_random_factor(name) else tensor
    new = set(filter(is_new_layer, last))
    only_head = all(torch.equal(start[name], last[name]) for name in last.keys() - new)
    for name in (name for name in new if last[name].dim() > 1):
        start[name] = torch.zeros_like(last[name]) if only_head else last[name]
    return start


def with_measured_noise(view: View) -> View:
    """For an observer who is not told of the defenses."""
    if not (share := noise_share_under_adam(view.update)):
        return view
    # Such noise most often comes from DP-SGD, which clips each record.
    return view.replace(unknown_record_scales=True).with_noise(
        {name: float(share * tensor.square().mean()) ** 0.5 for name, tensor in view.update.items()}
    )


def noise_share_under_adam(update: Tensors) -> float:
    return max(0.0, noise_share(update) - _EVEN_UNDER_ADAM) / (1 - _EVEN_UNDER_ADAM)


def noise_share(update: Tensors) -> float:
    """About how much of the linear layers' energy is noise of one size in every direction.

    Noise has even singular values and gradients have a few large ones. So this is the geometric mean of their
    squares over the plain mean (Mauchly's test of sphericity), as a share of what pure noise would give.
    """
    family = family_among(update)
    matrices = [
        tensor
        for name, tensor in update.items()
        if tensor.dim() == 2
        and min(tensor.shape) > 1
        and not family.is_embedding_table(name)
        and tensor.any()
    ]
    noise = energy = 0.0
    for matrix in matrices[:: 1 + len(matrices) // _SAMPLED_MATRICES]:
        rows = (matrix if len(matrix) <= matrix.shape[1] else matrix.T).double()
        # The mean logarithm of the diagonal in Bartlett's decomposition of a Wishart matrix.
        of_noise = torch.digamma((rows.shape[1] - torch.arange(len(rows))) / 2).mean() + math.log(2)
        noise += float((torch.linalg.slogdet(rows @ rows.T)[1] / len(rows) - of_noise).exp()) * rows.numel()
        energy += float(rows.square().sum())
    return min(1.0, noise / energy) if energy else 0.0
