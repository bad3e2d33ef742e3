"""What each client's defenses claim to have spent."""

from typing import Any

from fedsim.defense.base import PRIVACY, Client
from fedsim.defense.stacking import load_stack, reports_epsilon
from fedsim.store.folder import RunFolder
from fedsim.store.plans import ClientPlan


def describe_privacy(folder: RunFolder) -> dict[str, dict[str, Any] | None]:
    """By client. A ledger's entry from an earlier run says nothing of a run that keeps no account."""
    plans = map(ClientPlan.load, folder.client_plan(0).parent.glob("*.json"))
    return {
        plan.name: Client(plan.name, 0, memory_file=plan.memory_file).recall(PRIVACY)
        for plan in plans
        if reports_epsilon(load_stack(plan.defenses))
    }
