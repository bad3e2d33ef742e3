"""The whole job: train, capture, attack, score."""

import contextlib
import shlex
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedsim.attack.loading import PlannedAttack
from fedsim.base import terminal
from fedsim.base.errors import InputError, RunError
from fedsim.base.files import remove_partial_files
from fedsim.config.loading import ConfigSource, load_config
from fedsim.config.schema import CaptureSettings, Config
from fedsim.decision.gate import Gate
from fedsim.display.progress import progress_bars
from fedsim.display.summary import show_results
from fedsim.models.hub import hub_access
from fedsim.planning.gate import check_gate
from fedsim.planning.launch import check_runtime
from fedsim.planning.needs import Footprint, check_fit
from fedsim.planning.origin import record_start, require_same_config, require_same_sources
from fedsim.planning.run import RunPlan, plan_attacks, plan_run
from fedsim.report.page import write_report
from fedsim.runtime.launch import Runtime
from fedsim.store.folder import RunFolder, refuse_existing
from fedsim.store.lock import locked
from fedsim.store.plans import Progress, ServerPlan
from fedsim.store.results import Results
from fedsim.workflow import resuming
from fedsim.workflow.audit import attack_folder
from fedsim.workflow.clock import Clock, Step
from fedsim.workflow.opening import show_plan
from fedsim.workflow.results import describe_plan, describe_progress, forget_dropouts, update_results
from fedsim.workflow.schedule import Schedule, expect_attacks
from fedsim.workflow.stage import AttackStage


def run(config: ConfigSource = None, out: str | Path | None = None, resume: bool = False) -> dict[str, Any]:
    """Run a job, and return what results.json holds.

    Args:
        config: A YAML file's path, or a mapping. None: the defaults.
        out: The run folder. None: a new one in runs/.
        resume: Go on from the last finished round or attack in `out`. It needs no `config`.

    Raises:
        InputError: Before anything starts, if the config or the data is at fault.
        RunError: If the federation or an attack fails.
    """
    folder = Path(out) if out else None
    return (
        Job(load_config(resuming.config_to_use(config, folder, resume)), Runtime())
        .run(folder, resume)
        .as_data()
    )


@dataclass
class Job:
    config: Config
    runtime: Runtime
    # Across hosts: the clients whose data lies on this one.
    here: Sequence[str] | None = None
    quiet: bool = False
    # Whether to print private text where the output is no terminal.
    show_text: bool = False
    # The plan is checked against it, and the attacks that it needs are run. The caller applies it.
    gate: Gate = field(default_factory=Gate)
    clock: Clock = field(default_factory=Clock)

    def run(self, out: Path | None, resume: bool = False) -> Results:
        with hub_access(self.config.offline), contextlib.ExitStack() as held:
            if resume and out and out.is_dir():
                held.enter_context(locked(out))
                if resuming.has_begun(folder := RunFolder(out.absolute())):
                    return self._resume(folder)
                held.close()
            if out:
                refuse_existing(out)
            plan = plan_run(self.config, self.runtime.launch, self.here)
            check_gate(self.gate, plan)
            needs = check_fit(
                plan.server, plan.footprint, self.config, self.runtime.launch.backend, out or Path()
            )
            folder = RunFolder.create(out)
            held.enter_context(locked(folder.path))
            self._begin(plan, folder, needs)
            return self._carry_out(folder, plan.attacks, trained=False)

    def _begin(self, plan: RunPlan, folder: RunFolder, needs: str) -> None:
        record_start(folder, self.config)
        plan.save(folder)
        if not self.quiet:
            show_plan(plan, folder, needs, self.show_text)
        update_results(folder, status="running", **describe_plan(plan, folder))

    def _resume(self, folder: RunFolder) -> Results:
        config, launch = self.config, self.runtime.launch
        require_same_config(folder, config)
        require_same_sources(folder, config)
        check_runtime(config, launch)
        attacks, trained = plan_attacks(config), resuming.is_trained(folder)
        plan, done = ServerPlan.load(folder.server_plan), resuming.roll_back(folder, config.server.timeout)
        if not trained:
            check_fit(plan, Footprint.load(folder.footprint), config, launch.backend, folder.path, done)
        terminal.say(f"Resuming {folder.path}: {done} of {plan.rounds} rounds are finished.")
        return self._carry_out(folder, attacks, trained)

    def _carry_out(self, folder: RunFolder, attacks: Sequence[PlannedAttack], trained: bool) -> Results:
        config = self.config
        expect_attacks(self.clock, ServerPlan.load(folder.server_plan), attacks, config)
        try:
            if not trained:
                update_results(folder, status="running", error=None)
                self._train(folder)
            forget_dropouts(folder)
            shutil.rmtree(folder.kept_replies, ignore_errors=True)
            # From here on a run that is killed outright still has its utility on disk.
            update_results(folder, status="running", error=None, **describe_progress(folder, config))
            if config.baseline:
                self._train_baseline(folder)
            stage = AttackStage(
                attacks,
                config.seed,
                config.device,
                True,
                config.ray,
                config.offline,
                resume=True,
                clock=self.clock,
            )
            schedule = Schedule(folder, stage, config.control, config.observers, self.gate, self.quiet)
            failed_attacks = attack_folder(schedule, config.bounds)
            failures = "\n".join(filter(None, [*update_results(folder).false_claims, failed_attacks])) or None
            results = update_results(folder, status="failed" if failures else "complete", error=failures)
            write_report(folder.report, results)
        except BaseException as error:
            self._record_failure(folder, error)
            if isinstance(error, RunError | OSError):
                full = (
                    "The disk is full. "
                    if any(sign in str(error) for sign in ("No space left", "quota exceeded"))
                    else ""
                )
                raise RunError(
                    f"{error}\n{full}To go on: fedsim run --resume --out {shlex.quote(str(folder.path))}"
                ) from error
            raise
        if not self.quiet:
            show_results(results, folder, self.show_text)
        if failures:
            raise RunError(failures)
        return results

    def _train(self, folder: RunFolder) -> None:
        plan = ServerPlan.load(folder.server_plan)
        work, done = plan.rounds + len(plan.evaluate_rounds), _steps_in(Progress.of(folder))
        steps = [
            Step(kind)
            for number in range(1, plan.rounds + 1)
            for kind in ("round", "evaluation")[: 1 + (number in plan.evaluate_rounds)]
        ]
        self.clock.begin(steps[done:])

        def watch(progress: Progress) -> None:
            nonlocal done
            if not progress.roll_called:
                # Starting the processes is no part of a round.
                self.clock.begin(steps[done:])
            if newly := _steps_in(progress) - done:
                self.clock.step_done(newly)
            done += newly
            report(done, work)

        with progress_bars(self.clock.left) as track:
            report = track("training and evaluation")
            self.runtime.train(folder, self.config, watch)

    def _train_baseline(self, folder: RunFolder) -> None:
        clients = {
            name: entry.model_copy(update={"defenses": None}) for name, entry in self.config.clients.items()
        }
        bare = {
            "clients": clients,
            "defenses": (),
            "server": self.config.server.model_copy(update={"central_dp": None}),
            "capture": CaptureSettings(rounds=()),
            "attacks": (),
            "privacy_ledger": None,
            "baseline": False,
        }
        terminal.say("The baseline: the same training, undefended")
        twin = Job(self.config.model_copy(update=bare), self.runtime, quiet=True).run(
            folder.path / "baseline", resume=True
        )
        update_results(folder, baseline=twin.utility)

    def _record_failure(self, folder: RunFolder, error: BaseException) -> None:
        remove_partial_files(folder.path)
        status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
        # What broke the run may break this too, and must not be hidden by it.
        with contextlib.suppress(OSError, InputError):
            progress = describe_progress(folder, self.config)
            write_report(
                folder.report, update_results(folder, status=status, error=str(error) or None, **progress)
            )


def _steps_in(progress: Progress) -> int:
    return len(progress.rounds) + len(progress.evaluations)
