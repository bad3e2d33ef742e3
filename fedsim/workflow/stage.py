"""Running several attacks over a folder's captures: here, or side by side as Ray tasks."""

import contextlib
import math
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from fedsim.attack.loading import PlannedAttack
from fedsim.attack.observation import CaptureFolder, Wanted, everything
from fedsim.attack.observer import Observer, Server
from fedsim.attack.pipeline import AttackRun
from fedsim.base import terminal
from fedsim.base.progress import untracked
from fedsim.base.tensors import choose_device
from fedsim.config.schema import Device, PluginEntry, RaySettings
from fedsim.display.progress import progress_bars
from fedsim.planning.resources import Machine
from fedsim.runtime.child import Child
from fedsim.runtime.environment import child_environment
from fedsim.store.attempts import Attempt, attempt_folder, give_plain_name
from fedsim.store.folder import RunFolder
from fedsim.workflow.clock import Clock, Step

# Below this many cores an attack, one attack on all of them does as well.
_CORES_PER_WORKER = 4
_MODEL_COPIES_PER_WORKER, _WORKER_BASE_BYTES = 8, 1 << 30
_OUT_OF_TIME = "the time limit had passed."


class _Job(NamedTuple):
    entry: PluginEntry
    work: AttackRun
    stems: list[str]
    out: Path

    @property
    def step(self) -> Step:
        return Step(self.work.name, len(self.stems))


@dataclass(frozen=True)
class AttackStage:
    attacks: Sequence[PlannedAttack]
    seed: int
    device: Device = "auto"
    load_code: bool = True
    ray: RaySettings = field(default_factory=RaySettings)
    offline: bool = False
    # Whether to pass over what the folder holds already.
    resume: bool = False
    observer: Observer = field(default_factory=Server)
    clock: Clock = field(default_factory=Clock)
    # How much of the time that a limit leaves this stage may take.
    time_share: float = 1.0
    # Whether its attacks take too little time to count in the estimate, or to get a bar each.
    is_quick: bool = False

    def run(self, folder: RunFolder, wanted: Wanted = everything) -> list[str]:
        """Attacks what `observer` sees. Returns a line for each attack that failed."""
        jobs, failures = self._jobs(folder, wanted), []
        workers = self._workers(folder, len(jobs))
        on_ray = jobs and (workers > 1 or self.ray.address)
        with contextlib.closing(self._on_ray(jobs, workers) if on_ray else self._here(jobs)) as finished:
            for job, attempts in finished:
                for attempt in attempts:
                    attempt.keep_in(job.out)
                    if attempt.status == "failed":
                        failures.append(
                            f"The attack '{attempt.attack}' failed on {attempt.client},"
                            f" round {attempt.round}: {attempt.reason_for_a_log}"
                        )
        # Whoever names a file of candidates looks for its scores under the attack's own name.
        asked = {job.out: job.work.name for job in jobs if getattr(job.work.attack, "candidates", None)}
        if len(self.attacks) == 1 and asked:
            give_plain_name(*asked.popitem())
        return failures

    def skip(self, folder: RunFolder, wanted: Wanted, reason: str) -> None:
        """Store why these were not attacked. A result that is there already stays."""
        for job in self._jobs(folder, wanted):
            for attempt in job.work.skipped(job.stems, reason):
                attempt.keep_in(job.out)

    def _jobs(self, folder: RunFolder, wanted: Wanted) -> list[_Job]:
        captures = CaptureFolder(folder.captures, self.load_code, self.observer)
        jobs: list[_Job] = []
        claimed: dict[Path, str] = {}
        for entry, attack, caveats in self.attacks if any(map(wanted, captures.observations())) else ():
            work = AttackRun(
                entry.name, attack, folder, captures, self.seed, choose_device(self.device), caveats
            )
            out = attempt_folder(folder, work.name, work.signature, claimed)
            done = {file.stem for file in out.glob("*.json") if self.resume and Attempt.load(file).is_final}
            # Stretches of rounds are stored as one attempt, under the last one's name.
            is_summed = any(each.rounds for each in captures.observations())
            jobs += [
                _Job(entry, work, stems, out)
                for stems in work.groups(wanted)
                if not set(stems[-1:] if is_summed else stems) <= done
            ]
        return jobs

    def _workers(self, folder: RunFolder, jobs: int) -> int:
        if self.ray.attack_workers or self.ray.address:
            return min(jobs, self.ray.attack_workers or jobs)
        machine = Machine.this_one(choose_device(self.device).type == "cuda")
        parts = (folder.captures / "model", folder.captures / "weights")
        model = sum(max((file.stat().st_size for file in part.iterdir()), default=0) for part in parts)
        fitting = machine.memory // (_WORKER_BASE_BYTES + _MODEL_COPIES_PER_WORKER * model)
        return min(jobs, fitting, machine.gpus or machine.cpus // _CORES_PER_WORKER)

    def _here(self, jobs: Sequence[_Job]) -> Generator[tuple[_Job, list[Attempt]], None, None]:
        clock, allowed = self.clock, self.clock.allowed
        kept = None if allowed is None else allowed * (1 - self.time_share)
        clock.begin_attacks([] if self.is_quick else [job.step for job in jobs])
        if self.is_quick and jobs:
            names = ", ".join(dict.fromkeys(job.work.name for job in jobs))
            terminal.say(f"{names} on the captures, observer {self.observer.name}")
        for place, job in enumerate(jobs):
            seconds = None if kept is None else max(0.0, (clock.allowed or 0) - kept) / (len(jobs) - place)
            if is_skipped := clock.allowed == 0 and job.work.attack.when == "needed":
                yield job, job.work.skipped(job.stems, _OUT_OF_TIME)
            elif self.is_quick:
                yield job, job.work.attempt(job.stems, untracked, seconds)
            else:
                with progress_bars(clock.left) as track:
                    yield job, job.work.attempt(job.stems, clock.watching(track), seconds)
            clock.step_done(measured=not is_skipped)

    def _on_ray(
        self, jobs: Sequence[_Job], workers: int
    ) -> Generator[tuple[_Job, list[Attempt]], None, None]:
        machine = Machine.this_one(choose_device(self.device).type == "cuda")
        share = {
            "workers": workers,
            "cpus": machine.cpus,
            "gpus": machine.gpus,
            "cpu_only": self.device == "cpu",
        }
        order = {**share, "address": self.ray.address, "offline": self.offline}
        allowed = self.clock.allowed
        seconds = allowed and allowed * self.time_share / math.ceil(len(jobs) / workers)
        self.clock.begin_attacks([job.step._replace(kind="Ray task") for job in jobs])
        requests = [
            {
                "folder": str(job.work.folder.path),
                "entry": job.entry.model_dump(mode="json"),
                "observer": self.observer.label,
                "stems": job.stems,
                "seconds": seconds,
                "load_code": self.load_code,
                "device": self.device,
                "seed": self.seed,
                "caveats": list(job.work.caveats),
                "queued": job.work.queued,
            }
            for job in jobs
        ]
        child = Child("fedsim.runtime.attack_tasks", order, child_environment(self.ray.address))
        with contextlib.closing(child), progress_bars(self.clock.left) as track:
            report = track(f"attacks as {len(jobs)} Ray tasks")
            for count, (index, attempts) in enumerate(child.ask(requests), 1):
                self.clock.step_done()
                report(count, len(jobs))
                yield jobs[index], [Attempt.model_validate(each) for each in attempts]
