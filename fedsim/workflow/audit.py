"""All that follows training: attacks, their controls and bounds, on a folder with captures."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from fedsim.attack.loading import PlannedAttack, load_attack
from fedsim.attack.observation import CaptureFolder
from fedsim.base import terminal
from fedsim.base.errors import InputError, RunError
from fedsim.base.options import Options
from fedsim.base.plugins import short_name
from fedsim.config.schema import (
    ALL_OBSERVERS,
    Bounds,
    BoundSettings,
    Device,
    Observers,
    PluginEntry,
    RaySettings,
    Seed,
)
from fedsim.decision.gate import Gate
from fedsim.display.progress import progress_bars
from fedsim.display.summary import show_results
from fedsim.fisher.capture import write_bounds
from fedsim.foreign.pairs import take_over_pairs
from fedsim.report.page import write_report
from fedsim.store.folder import RunFolder
from fedsim.store.lock import locked
from fedsim.store.results import Results, Status
from fedsim.workflow.clock import Clock
from fedsim.workflow.results import update_results
from fedsim.workflow.schedule import Schedule
from fedsim.workflow.stage import AttackStage


class AttackSettings(Options):
    """The keys of `fedsim attack --set` that are not the attack's own."""

    # None: the run's public seed.
    seed: Seed | None = None
    device: Device = "auto"
    ray: RaySettings = RaySettings()
    observers: Observers = ALL_OBSERVERS
    control: bool = True
    bounds: Bounds = None


def attack_folder(schedule: Schedule, bounds: BoundSettings | None) -> str | None:
    """Returns a description of the attacks that failed, if any did."""
    folder, stage = schedule.folder, schedule.stage
    for planned in stage.attacks:
        for caveat in planned.caveats:
            terminal.warn(f"{short_name(planned.entry.name)}: {caveat}")
    if stage.attacks:
        try:
            schedule.run()
        finally:
            # The control's captures follow from the truth, and can be made again.
            shutil.rmtree(folder.control.captures, ignore_errors=True)
    if bounds and folder.captures.exists():
        with progress_bars() as track:
            write_bounds(folder, CaptureFolder(folder.captures, stage.load_code), bounds, stage.device, track)
    return "\n".join(schedule.failures) or None


def attack_stored(
    path: Path,
    entries: Sequence[PluginEntry],
    settings: AttackSettings,
    load_code: bool,
    show_text: bool = False,
    gate: Gate | None = None,
    clock: Clock | None = None,
) -> Results:
    folder, attacks = RunFolder(path.absolute()), [load_attack(entry) for entry in entries]
    captures = CaptureFolder(folder.captures)
    if folder.results.exists() and "base" in Results.load(folder.results).config:
        raise InputError(
            f"{path} holds a finished model, and no server's view. Run `fedsim audit-model` again."
        )
    tampered = any(each.tampered for each in captures.observations())
    for entry, attack in zip(entries, attacks, strict=True):
        if attack.tampers() and not tampered:
            raise InputError(
                f"'{entry.name}' changes the model that is sent, so it must be listed in a run's attacks."
            )
    planned = [
        PlannedAttack(entry, attack, attack.prepare(captures.plan.language))
        for entry, attack in zip(entries, attacks, strict=True)
    ]
    seed = captures.plan.seed if settings.seed is None else settings.seed

    def record(status: Status, error: str | None) -> Results:
        # Where the folder is a whole run's, the status stays that run's.
        results = update_results(
            folder, **({} if folder.config.exists() else {"status": status, "error": error})
        )
        write_report(folder.report, results)
        return results

    with locked(folder.path):
        take_over_pairs(folder)
        stage = AttackStage(planned, seed, settings.device, load_code, settings.ray, clock=clock or Clock())
        schedule = Schedule(folder, stage, settings.control, settings.observers, gate or Gate())
        try:
            failures = attack_folder(schedule, settings.bounds)
        except KeyboardInterrupt:
            record("interrupted", None)
            raise
        results = record("failed" if failures else "complete", failures)
    show_results(results, folder, show_text)
    if faults := [*results.false_claims, *filter(None, [failures])]:
        raise RunError("\n".join(faults))
    return results
