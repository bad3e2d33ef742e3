"""What each client's defenses claim to have spent, what its canaries say of that, and what is proved."""

from collections.abc import Sequence
from pathlib import Path

from fedsim.config.schema import CentralDp, Config
from fedsim.defense.base import Client
from fedsim.defense.proof import account_fault, clipping_fault
from fedsim.defense.stacking import Listed, load_stack, reports_epsilon
from fedsim.defense.trained import PLAN
from fedsim.scoring.ceiling import USUAL_DELTA, ceiling, gaussian_epsilon
from fedsim.scoring.epsilon import lower_bound, measured_noise, noise_is_too_small, refutes_below
from fedsim.store.attack_result import CLIENT, RELEASED, SERVER
from fedsim.store.canaries import CanaryEvidence
from fedsim.store.folder import RunFolder
from fedsim.store.plans import ClientPlan, Progress
from fedsim.store.results import Canaries, ClientSummary, Guarantee, Privacy


def add_privacy(clients: Sequence[ClientSummary], folder: RunFolder, config: Config) -> None:
    """Set each client's account and guarantees. One on another host has neither."""
    plans = {plan.name: plan for plan in map(ClientPlan.load, folder.client_plan(0).parent.glob("*.json"))}
    stacks = {name: load_stack(plan.defenses) for name, plan in plans.items()}
    # A ledger's entry from an earlier run says nothing of a run that keeps no account.
    private = [name for name, stack in stacks.items() if reports_epsilon(stack)]
    progress = Progress.of(folder)
    for client in clients:
        name = client.name
        client.privacy = _account(folder, plans[name], len(private)) if name in private else None
        if client.privacy and config.privacy_ledger:
            client.privacy.scope = "ledger"
        # Each is a guarantee or the reason for none, with the observers that it is for.
        proofs: list[tuple[Guarantee | str, tuple[str, ...]]] = []
        if name in private:
            proofs.append((_own_guarantee(client.privacy, stacks[name]), (SERVER, CLIENT, RELEASED)))
        # Central noise covers this run alone, so it must not stand in for a ledger's total.
        if config.server.central_dp and not (name in private and config.privacy_ledger):
            rounds = sum(name in each["replies"] for each in progress.rounds)
            central = _central_guarantee(config.server.central_dp, stacks.get(name), rounds)
            proofs.append((central, (CLIENT, RELEASED)))
        if proofs and not progress.finished:
            proofs = [("the training did not finish", ())]
        if proofs and Path(config.model, PLAN).is_file():
            proofs = [("it starts from an earlier run's model, which may hold the same records", ())]
        client.no_guarantee = next((proof for proof, _ in proofs if isinstance(proof, str)), None)
        client.guarantees = {}
        for proof, observers in proofs:
            for observer in observers:
                if isinstance(proof, Guarantee):
                    known = client.guarantees.get(observer, proof)
                    client.guarantees[observer] = known if known.ceiling <= proof.ceiling else proof


def _own_guarantee(account: Privacy | None, stack: Sequence[Listed]) -> Guarantee | str:
    if account is None:
        return "its defense booked no account"
    if account.epsilon is None:
        return "its epsilon is unbounded"
    if account.refutation:
        return "its canaries refute its account"
    return account_fault(stack) or account.claim or "its account lists no steps"


def _central_guarantee(settings: CentralDp, stack: Sequence[Listed] | None, rounds: int) -> Guarantee | str:
    if not settings.noise_multiplier:
        return "server.central_dp adds no noise"
    if stack is None:
        return "it runs on another host, where its clipping cannot be checked"
    if not rounds:
        return "it sent no update"
    # The noise is sized for adding a client. One person can turn the client's clipped update round, which
    # moves it by twice the norm. Who takes part in a round is no secret, so sampling earns nothing.
    noise = settings.noise_multiplier / 2 / rounds**0.5
    return clipping_fault(stack) or Guarantee(
        epsilon=gaussian_epsilon(noise), delta=USUAL_DELTA, unit="person", ceiling=ceiling([(noise, 1, 1)])
    )


def _account(folder: RunFolder, plan: ClientPlan, clients: int) -> Privacy | None:
    booked = Client(plan.name, 0, memory_file=plan.memory_file).account()
    account = Privacy.model_validate(booked) if booked else None
    if account and account.history and account.epsilon is not None:
        account.ceiling = ceiling(account.history)
    if account and folder.canaries(plan.name).exists():
        evidence = CanaryEvidence.load(folder.canaries(plan.name))
        account.epsilon_lower_bound, highest = lower_bound(evidence, account.delta)
        account.canaries = Canaries(
            count=len(evidence.included),
            ceiling=highest,
            noise_multiplier=measured_noise(evidence.tally),
            noise_too_small=noise_is_too_small(evidence.tally, clients),
            refutes_below=refutes_below(evidence, account.delta, clients),
        )
    return account
