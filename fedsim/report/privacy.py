"""Sentences on a privacy budget. None gives an epsilon without what it covers."""

from fedsim.store.results import Privacy

_SCOPES = {"run": "this run alone", "ledger": "all runs on its ledger"}


def coverage(privacy: Privacy, fixed_seed: bool) -> str:
    covered = f"for one {privacy.unit}, over {_SCOPES[privacy.scope]}"
    return f"{covered}, assuming that the fixed private seed stays secret" if fixed_seed else covered


def spent(privacy: Privacy, fixed_seed: bool) -> str:
    epsilon = "unbounded" if privacy.epsilon is None else f"{privacy.epsilon:.3g}"
    return f"epsilon {epsilon} at delta {privacy.delta:g}, {coverage(privacy, fixed_seed)}"
