"""Refusing a plan on which a gate cannot work."""

from collections.abc import Iterator

from fedsim.base import terminal
from fedsim.base.errors import InputError
from fedsim.decision.gate import Gate
from fedsim.defense.base import escapes_attacks, only_rewrites, overrides
from fedsim.defense.stacking import reports_epsilon
from fedsim.planning.run import RunPlan
from fedsim.store.attack_result import SERVER


def check_gate(gate: Gate, plan: RunPlan) -> None:
    if not gate.flags:
        return
    if not plan.attacks:
        raise InputError(f"{gate.flags} needs attacks, and the config lists none.")
    # A guarantee can pass the gate without any attack, and so can an undefended model that shows nothing.
    may_be_proved = all(reports_epsilon(client.stack) for client in plan.clients)
    for reason in why_it_never_passes(plan) if gate.observer == SERVER and not may_be_proved else ():
        terminal.warn(f"This config cannot get `no leak found`, so expect {gate.flags} to fail: {reason}")
    for metric in (
        metric for metric in gate.limits if metric.startswith("nerr") or metric.endswith("_sensitive")
    ):
        for client in plan.clients:
            if not any(record.entities or record.sensitive for record in client.data.splits.train):
                raise InputError(
                    f"{metric} is undefined for '{client.data.name}', whose data marks nothing as"
                    " sensitive. Set `sensitive` on it, or gate on rougeL."
                )


def why_it_never_passes(plan: RunPlan) -> Iterator[str]:
    if not plan.config.control:
        yield "without `control`, nothing shows that the attacks work at all."
    if bare := [client.data.name for client in plan.clients if not client.stack]:
        yield f"'{bare[0]}' has no defense, so an attack's failure would show only its own limits."
    server = plan.server
    if len({name for number in server.capture_rounds for name in server.sampled(number)}) < len(
        server.clients
    ):
        yield "some client takes part in no captured round. Raise server.clients_per_round or capture.rounds."
    mods = {listed.name: listed.mod for client in plan.clients for listed in client.stack}
    for name, mod in mods.items():
        if escapes_attacks(mod):
            yield f"{name} changes the loss, or the records without `imitate_rewrite` and `read_back`."
        elif not overrides(mod, "allow_for") and not only_rewrites(mod):
            yield f"{name} has no `allow_for`, so the attacks cannot allow for it."
    for client in plan.clients:
        splits, training = client.data.splits, client.defended
        uses_all = training.sampling != "poisson" and training.steps * training.batch_size >= len(
            splits.train
        )
        if uses_all and not splits.dev and not splits.test:
            yield f"'{client.data.name}' keeps no records out of training to compare with. Change `split`."
            return
    for planned in (planned for planned in plan.attacks if planned.caveats and planned.attack.decisive):
        yield f"{planned.entry.name} has less than its default budget."
