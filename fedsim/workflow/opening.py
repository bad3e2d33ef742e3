"""The lines that open a run."""

from fedsim.base import terminal
from fedsim.data.notes import without_examples
from fedsim.data.people import count_people, privacy_unit
from fedsim.planning.run import RunPlan
from fedsim.store.folder import RunFolder

_CLIENTS_SHOWN = 12


def show_plan(plan: RunPlan, folder: RunFolder, needs: str, show_text: bool) -> None:
    config = plan.config
    terminal.say(
        f"{config.model}, {config.task}, {config.rounds} rounds of {config.server.strategy}, "
        f"batch {config.batch_size}, dropout {'on' if config.dropout else 'off'}",
        "bold",
    )
    for client in plan.clients[:_CLIENTS_SHOWN]:
        kind = "synthetic " if client.data.synthetic else ""
        defenses = ", ".join(listed.name for listed in client.stack) or "no defense"
        train = client.data.splits.train
        people, records = count_people(train), len({each.window_of or each.id for each in train})
        whose = (
            f" of {people:,} {'people' if people > 1 else 'person'}"
            if people < records or privacy_unit(train) == "person"
            else ""
        )
        windows = f" in {len(train):,} windows" if records < len(train) else ""
        terminal.say(f"  {client.data.name}: {records:,} {kind}training records{whose}{windows}, {defenses}")
    if len(plan.clients) > _CLIENTS_SHOWN:
        terminal.say(f"  and {len(plan.clients) - _CLIENTS_SHOWN} more clients")
    terminal.say(needs)
    terminal.say(f"Run folder: {folder.path}")
    for warning in plan.warnings:
        terminal.warn(warning if terminal.shows_text(show_text) else without_examples(warning))
