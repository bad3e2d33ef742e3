"""What a study will cost, roughly, before it starts."""

import time
from collections.abc import Sequence
from datetime import timedelta

import torch

from fedsim.attack.membership import MembershipAttack
from fedsim.base.tensors import choose_device
from fedsim.planning.needs import amount, disk_needed
from fedsim.planning.run import RunPlan

_START_SECONDS, _SECONDS_PER_BYTE_SENT = 10, 8e-9
# In floating-point operations for each weight and token.
_TRAINING, _SCORING, _MATCHING, _UNTANGLING = 8, 3, 14, 150
# For each weight and token of one record: some hundred candidates are scored.
_CONFIRMING = 5000
# A step reads all weights, however few tokens it has.
_FEWEST_TOKENS = 50


def describe_cost(runs: Sequence[tuple[RunPlan, int]], keep_captures: bool) -> str:
    """`runs` has each plan with the number of times that it is run."""
    speed, seconds, attacks, disks = product_rate(choose_device(runs[0][0].config.device)), 0.0, 0, []
    for plan, times in runs:
        server, size = plan.server, plan.footprint
        captures = len(server.capture_rounds) * (1 if server.masking else server.clients_per_round)
        tokens = size.tokens * (server.clients_per_round if server.masking else 1)
        messages = server.rounds * server.clients_per_round
        held_out = sum(len(client.data.splits.dev) + len(client.data.splits.test) for client in plan.clients)
        work: float = (
            messages * _TRAINING * size.tokens
            + len(server.evaluate_rounds) * _SCORING * held_out * size.record_tokens
        )
        controlled = plan.config.control and any(client.stack for client in plan.clients)
        for planned in plan.attacks:
            steps, rounds = getattr(planned.attack, "steps", 0), getattr(planned.attack, "rounds", 0)
            once: float = steps * _MATCHING * max(tokens, _FEWEST_TOKENS)
            if rounds:
                once += _UNTANGLING * tokens * _searched_share(tokens)
            if isinstance(planned.attack, MembershipAttack):
                once += _CONFIRMING * size.record_tokens
            limit = (planned.attack.max_seconds or float("inf")) * speed / size.encoder_weights
            work += captures * min(once, limit) * (2 if controlled else 1)
        seconds += times * (
            _START_SECONDS
            + work * size.encoder_weights / speed
            + messages * size.trained * _SECONDS_PER_BYTE_SENT
        )
        attacks += times * captures * len(plan.attacks)
        disks += [disk_needed(server, size)] * times
    return (
        f"{len(disks)} federation{'' if len(disks) == 1 else 's'}"
        f" and {attacks} attack{'' if attacks == 1 else 's'}: very roughly"
        f" {timedelta(minutes=max(1, round(seconds / 60)))} here, and"
        f" {amount(sum(disks) if keep_captures else max(disks))} of disk."
    )


def _searched_share(tokens: int) -> float:
    """untangle skips its search on a large update."""
    return 1 if tokens < 2500 else 0.2


def product_rate(device: torch.device) -> float:
    """Floating-point operations a second, in a large matrix product."""
    size = 4096 if device.type == "cuda" else 768
    matrix, seconds = torch.ones(size, size, device=device), []
    for _ in range(5):
        start = time.perf_counter()
        float((matrix @ matrix)[0, 0])
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)
