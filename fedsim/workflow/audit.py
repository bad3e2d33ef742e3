"""All that follows training: attacks, their controls and bounds, on a folder with captures."""

import shutil
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from fedsim.attack.base import Attack
from fedsim.attack.control import write_control
from fedsim.attack.loading import PlannedAttack, load_attack
from fedsim.attack.membership import MembershipAttack
from fedsim.attack.observation import CaptureFolder
from fedsim.base import terminal
from fedsim.base.errors import InputError, RunError
from fedsim.base.options import Options
from fedsim.base.plugins import short_name
from fedsim.config.schema import (
    DEFAULT_ATTACK_FOR,
    Bounds,
    BoundSettings,
    Device,
    PluginEntry,
    RaySettings,
    Seed,
)
from fedsim.decision.follow_up import beyond_reconstruction, lacking_kinds, lacking_only_membership
from fedsim.display.progress import progress_bars
from fedsim.display.summary import show_results
from fedsim.fisher.capture import write_bounds
from fedsim.report.page import write_report
from fedsim.store.evidence import Kind
from fedsim.store.folder import RunFolder
from fedsim.store.lock import locked
from fedsim.store.results import Results, Status
from fedsim.workflow.results import update_results
from fedsim.workflow.stage import AttackStage


class AttackSettings(Options):
    """The keys of `fedsim attack --set` that are not the attack's own."""

    # None: the run's public seed.
    seed: Seed | None = None
    device: Device = "auto"
    ray: RaySettings = RaySettings()
    control: bool = True
    bounds: Bounds = None


def attack_folder(
    folder: RunFolder,
    stage: AttackStage,
    control: bool,
    bounds: BoundSettings | None,
    needs: Sequence[tuple[Kind, ...]] = (),
) -> str | None:
    """Returns a description of the attacks that failed, if any did. `needs` is that of a gate."""
    failures = []
    for planned in stage.attacks:
        for caveat in planned.caveats:
            terminal.warn(f"{short_name(planned.entry.name)}: {caveat}")
    if stage.attacks:
        try:
            failures += _attack_with_control(folder, stage, control, needs)
        finally:
            # The control's captures follow from the truth, and can be made again.
            shutil.rmtree(folder.control.captures, ignore_errors=True)
    if bounds and folder.captures.exists():
        with progress_bars() as track:
            write_bounds(folder, CaptureFolder(folder.captures, stage.load_code), bounds, stage.device, track)
    return "\n".join(failures) or None


def _attack_with_control(
    folder: RunFolder, stage: AttackStage, control: bool, needs: Sequence[tuple[Kind, ...]]
) -> list[str]:
    """Tests of membership that run only where needed wait for the other attacks' results."""
    waiting = [each for each in stage.attacks if _waits(each.attack)]
    if len(waiting) == len(stage.attacks):
        waiting = []
    first = replace(stage, attacks=[each for each in stage.attacks if each not in waiting])
    failures = first.run(folder)
    controlled = control and write_control(folder, stage.load_code, stage.device)

    def on_control(control_stage: AttackStage, clients: Collection[str] | None = None) -> list[str]:
        if not controlled:
            return []
        terminal.say("The control: the same attacks on the same batches, undefended")
        return [
            f"Control: {line}" for line in replace(control_stage, resume=True).run(folder.control, clients)
        ]

    def follow_up(attacks: Sequence[PlannedAttack], clients: Collection[str]) -> list[str]:
        if not clients:
            return []
        later = replace(stage, attacks=attacks)
        chosen = (each for each in CaptureFolder(folder.captures).observations() if each.client in clients)
        contributors = {name for observation in chosen for name in observation.contributors}
        return later.run(folder, clients) + on_control(later, contributors)

    failures += on_control(first)
    results = update_results(folder).attacks
    if waiting:
        failures += follow_up(waiting, beyond_reconstruction(results))
    else:
        # No client gets `no leak found` without such a test, whichever attacks were listed.
        failures += follow_up([_default_attack("membership")], lacking_only_membership(results))
    for kinds in needs:
        planned = (kinds == ("membership",) and next(iter(waiting), None)) or _default_attack(kinds[-1])
        results = update_results(folder).attacks
        failures += follow_up([planned], lacking_kinds(results, kinds, short_name(planned.entry.name)))
    return failures


def _waits(attack: Attack) -> bool:
    return isinstance(attack, MembershipAttack) and attack.when == "needed"


def _default_attack(kind: Kind) -> PlannedAttack:
    entry = PluginEntry.model_validate(DEFAULT_ATTACK_FOR[kind])
    return PlannedAttack(entry, load_attack(entry), [])


def attack_stored(
    path: Path,
    entries: Sequence[PluginEntry],
    settings: AttackSettings,
    load_code: bool,
    show_text: bool = False,
) -> Results:
    folder, attacks = RunFolder(path.absolute()), [load_attack(entry) for entry in entries]
    captures = CaptureFolder(folder.captures)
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
        stage = AttackStage(planned, seed, settings.device, load_code, settings.ray)
        try:
            failures = attack_folder(folder, stage, settings.control, settings.bounds)
        except KeyboardInterrupt:
            record("interrupted", None)
            raise
        results = record("failed" if failures else "complete", failures)
    show_results(results, folder, show_text)
    if failures:
        raise RunError(failures)
    return results
