"""Refusing a plan on which --fail-above cannot work."""

from fedsim.base.errors import InputError
from fedsim.planning.run import RunPlan
from fedsim.scoring.gate import Gate


def check_gate(gate: Gate, plan: RunPlan) -> None:
    if gate.limits and not plan.attacks:
        raise InputError("--fail-above needs attacks, and the config lists none.")
    for metric in (
        metric for metric in gate.limits if metric.startswith("nerr") or metric.endswith("_sensitive")
    ):
        for client in plan.clients:
            if not any(record.entities or record.sensitive for record in client.data.splits.train):
                raise InputError(
                    f"{metric} is undefined for '{client.data.name}', whose data marks nothing as"
                    " sensitive. Set `sensitive` on it, or gate on rougeL."
                )
