"""The search for a setting's own learning rate."""

from collections.abc import Callable, Iterator

from fedsim.config.schema import DEFAULT_SERVER_LR, Config

# If that many higher rates gain nothing, one lower rate is tried as well.
_LR_STEP, MOST_RATES = 3, 4


def lr_key(config: Config) -> str:
    return "training.lr" if config.upload == "weights" else "server.lr"


def own_lr(config: Config) -> float:
    return config.training.lr if config.upload == "weights" else config.server.lr or DEFAULT_SERVER_LR


def best_rate(start: float, utility_at: Callable[[float], float | None]) -> float:
    """Raises the rate until utility falls. If none beats `start`, lowers it likewise."""
    utilities: dict[float, float] = {}
    for factor in (_LR_STEP, 1 / _LR_STEP):
        most = max(MOST_RATES, len(utilities) + 1)
        for lr in _rates(start, factor):
            if lr not in utilities and len(utilities) < most:
                utilities[lr] = utility_at(lr) or 0.0
            if utilities.get(lr, -1) < max(utilities.values()):
                break
        best = max(utilities, key=utilities.__getitem__)
        if best != next(iter(utilities)):
            break
    return best


def _rates(start: float, factor: float) -> Iterator[float]:
    return (float(f"{start * factor**step:.2g}") for step in range(MOST_RATES))
