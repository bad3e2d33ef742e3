"""What each client's defenses claim to have spent, and what its canaries say of that claim."""

from fedsim.defense.base import Client
from fedsim.defense.stacking import load_stack, reports_epsilon
from fedsim.scoring.epsilon import lower_bound, measured_noise, noise_is_too_small, refutes_below
from fedsim.store.canaries import CanaryEvidence
from fedsim.store.folder import RunFolder
from fedsim.store.plans import ClientPlan
from fedsim.store.results import Canaries, Privacy


def describe_privacy(folder: RunFolder) -> dict[str, Privacy | None]:
    """By client. A ledger's entry from an earlier run says nothing of a run that keeps no account."""
    plans = map(ClientPlan.load, folder.client_plan(0).parent.glob("*.json"))
    private = [plan for plan in plans if reports_epsilon(load_stack(plan.defenses))]
    return {plan.name: _account(folder, plan, len(private)) for plan in private}


def _account(folder: RunFolder, plan: ClientPlan, clients: int) -> Privacy | None:
    booked = Client(plan.name, 0, memory_file=plan.memory_file).account()
    account = Privacy.model_validate(booked) if booked else None
    if account and folder.canaries(plan.name).exists():
        evidence = CanaryEvidence.load(folder.canaries(plan.name))
        account.epsilon_lower_bound, ceiling = lower_bound(evidence, account.delta)
        account.canaries = Canaries(
            count=len(evidence.included),
            ceiling=ceiling,
            noise_multiplier=measured_noise(evidence.tally),
            noise_too_small=noise_is_too_small(evidence.tally, clients),
            refutes_below=refutes_below(evidence, account.delta, clients),
        )
    return account
