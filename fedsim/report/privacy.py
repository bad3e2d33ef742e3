"""Sentences on a privacy budget. None gives an epsilon without what it covers."""

from fedsim.store.attack_result import RELEASED, SERVER
from fedsim.store.results import ClientSummary, Guarantee, Privacy

_SCOPES = {"run": "this run alone", "ledger": "all runs on its ledger"}


def coverage(budget: Privacy | Guarantee, fixed_seed: bool) -> str:
    covered = f"for one {budget.unit}, over {_SCOPES[budget.scope if isinstance(budget, Privacy) else 'run']}"
    return f"{covered}, assuming that the fixed private seed stays secret" if fixed_seed else covered


def spent(budget: Privacy | Guarantee, fixed_seed: bool) -> str:
    epsilon = "unbounded" if budget.epsilon is None else f"{budget.epsilon:.3g}"
    return f"epsilon {epsilon} at delta {budget.delta:g}, {coverage(budget, fixed_seed)}"


def proof(client: ClientSummary, fixed_seed: bool) -> str:
    """What the client's ceilings rest on, or why it has none. Empty without differential privacy."""
    own, central = client.guarantees.get(SERVER), client.guarantees.get(RELEASED)
    sentences = []
    if own and client.privacy:
        sentences.append(f"The client's own noise gives {spent(client.privacy, fixed_seed)}.")
    if central and central != own:
        sentences.append(f"Noise from a trusted server gives {spent(central, fixed_seed)}.")
    if client.no_guarantee:
        rest = "Nothing more" if sentences else "Nothing"
        sentences.append(f"{rest} is proved, because {client.no_guarantee}.")
    return " ".join(sentences)
