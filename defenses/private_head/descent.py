"""One round's training: gradient descent with momentum, on all people at once."""

from typing import NamedTuple

import torch

from defenses.private_head.coordinates import Coordinates
from defenses.private_head.features import Features
from defenses.private_head.mechanism import Mechanism
from defenses.private_head.model import Head
from fedsim import Client, Tensors

# The share of a round's budget that counts the people, so that no step depends on their exact number.
_COUNT_SHARE = 0.01
_MOMENTUM = 0.8


class _Limits(NamedTuple):
    """The learning rate stays below both."""

    # The deviation that the noise of all rounds leaves in a logit.
    logit_noise: float
    # The rate on the people's mean gradient.
    rate: float


_FOR_TOKENS, _FOR_TEXTS = _Limits(3.0, 300), _Limits(1.7, 60)


def step_shares(steps: int) -> list[float]:
    """How a round's budget is divided: the count first, and then each step."""
    return [_COUNT_SHARE, *[(1 - _COUNT_SHARE) / steps] * steps]


@torch.no_grad()
def descend(
    head: Head, features: Features, mechanism: Mechanism, steps: int, client: Client, state: Tensors
) -> tuple[torch.Tensor, torch.Tensor]:
    """The change of the head's weight and bias. It depends on the records through `mechanism` alone.

    The momentum starts at the global head's mean step since this client's last round, which `state` keeps.
    That holds clients with different labels to one course.
    """
    space, (count_share, *shares) = Coordinates(head, features.whitening), step_shares(steps)
    ones = (torch.ones_like(group.weights[:, :1]) for group in features.groups)
    people = float(mechanism.release(ones, head.linear.bias[:1], count_share).clamp_min(1))
    limits = _FOR_TOKENS if head.per_token else _FOR_TEXTS
    total_noise = mechanism.noise * steps * client.rounds**0.5
    rate = (1 - _MOMENTUM) / (total_noise / limits.logit_noise + people / limits.rate)

    point = start = space.point_of(head.linear.weight, head.linear.bias)
    rounds_since = client.round - int(state.get("round", client.round))
    step = (start - state["start"].to(start)) / (steps * rounds_since) if rounds_since > 0 else 0 * start
    state |= {"start": start, "round": torch.tensor(client.round)}
    for share in shares:
        gradients = (space.gradients(point, group) for group in features.groups)
        step = _MOMENTUM * step - rate * mechanism.release(gradients, point, share)
        point = point + step
    return space.as_tensors(point - start)
