"""Running one attack over a run's captures, and storing what it recovers."""

import copy
import functools
import hashlib
import json
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import astuple, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from fedsim.attack.base import Attack, AttackContext, NotApplicable, Reconstruction
from fedsim.attack.candidate_files import read_candidates
from fedsim.attack.candidates import Grant, add_sources, draw_grant
from fedsim.attack.cleanup import memory_returned
from fedsim.attack.extraction import ExtractionAttack, draw_prompts
from fedsim.attack.imitation import Imitator
from fedsim.attack.membership import MembershipAttack
from fedsim.attack.observation import Allowance, CaptureFolder, Observation, Wanted, everything
from fedsim.attack.outcome import (
    against_the_truth,
    common_weaknesses,
    over_stretches,
    recovered,
    with_reading_back,
)
from fedsim.base.errors import LESS_MEMORY, InputError, is_out_of_memory
from fedsim.base.plugins import is_shipped, short_name
from fedsim.base.progress import Tracker
from fedsim.base.seeds import derive_seed, seeded
from fedsim.store.attack_result import SERVER
from fedsim.store.attempts import Attempt, attempt_folder
from fedsim.store.attendance import truths_behind
from fedsim.store.folder import RunFolder
from fedsim.store.truth import Truth, read_truth, read_truths


@dataclass(frozen=True)
class AttackRun:
    reference: str
    attack: Attack
    folder: RunFolder
    captures: CaptureFolder
    seed: int
    device: torch.device
    caveats: Sequence[str] = ()
    queued: int = field(default_factory=time.time_ns)

    @property
    def options(self) -> dict[str, Any]:
        return self.attack.model_dump(mode="json")

    @cached_property
    def signature(self) -> str:
        # A file may change under its name.
        records = [list(map(astuple, each.candidates)) for each in self._files if each]
        return _digest([self.name, self.options, self.seed, self.captures.unknown_defenses, *records])

    @property
    def name(self) -> str:
        """The attack's reference, and what it is shown where that is not the server's whole captures."""
        return "-".join(filter(None, [self.reference, self.captures.observer.label]))

    def run(self, track: Tracker) -> list[Attempt]:
        out = attempt_folder(self.folder, self.name, self.signature, {})
        attempts = [attempt for group in self.groups() for attempt in self.attempt(group, track)]
        for attempt in attempts:
            attempt.keep_in(out)
        return attempts

    def groups(self, wanted: Wanted = everything) -> list[list[str]]:
        """The stems of the captures, in the groups that are attacked together."""
        stems = [each._capture.stem for each in self.captures.observations() if wanted(each)]
        return [[each._capture.stem for each in group] for group in self.attack.group(self._observe(stems))]

    def attempt(self, stems: Sequence[str], track: Tracker, seconds: float | None = None) -> list[Attempt]:
        """`seconds` is its share of a job's time limit."""
        deadline = None if seconds is None else time.monotonic() + seconds
        with memory_returned(self.device):
            attempts = self._attack(self._observe(stems), track, deadline)
        is_late = deadline is not None and time.monotonic() >= deadline
        return [each.model_copy(update={"out_of_time": is_late and each.cut_short}) for each in attempts]

    def skipped(self, stems: Sequence[str], reason: str) -> list[Attempt]:
        group, outcome = self._observe(stems), {"status": "skipped", "reason": reason}
        attempts = [self._attempt(observation, outcome, Allowance(), 0.0) for observation in group]
        return [over_stretches(attempts, group, pooled=True)] if group[0].rounds else attempts

    def _observe(self, stems: Sequence[str]) -> list[Observation]:
        stored = {each._capture.stem: each for each in self.captures.observations(self.attack.adaptive)}
        return [self._with_knowledge(stored[stem]) for stem in stems]

    def _with_knowledge(self, observation: Observation) -> Observation:
        """Here and in `_grant` alone does anything pass from truth/ to an attack."""
        if not (knowledge := self.attack.knowledge):
            return observation
        truth = read_truth(self.folder, observation.contributors, observation.round)
        if truth is None:
            raise InputError(
                f"`knowledge` comes from truth/, which has nothing on {observation.client} in round "
                f"{observation.round}. Leave `knowledge` out to have labels and lengths inferred."
            )
        records = truth.as_trained().records
        return replace(
            observation,
            labels=[record.labels for record in records] if "labels" in knowledge else None,
            lengths=[len(record.ids) for record in records] if "lengths" in knowledge else None,
        )

    def _attack(
        self,
        group: Sequence[Observation],
        track: Tracker,
        deadline: float | None,
        weaknesses: Sequence[str] = (),
    ) -> list[Attempt]:
        start, limit = time.monotonic(), self.attack.max_seconds
        named = ", ".join(dict.fromkeys(each.client for each in group))
        is_summed, observer = bool(group[0].rounds), self.captures.observer.name
        rounds = "round " + ", ".join(dict.fromkeys(str(each.round) for each in group))
        seen_by = "" if observer == SERVER else f", observer {observer}"
        progress = track(
            f"{short_name(self.reference)} on {named}, {'all rounds' if is_summed else rounds}{seen_by}"
        )
        context = AttackContext(
            self.seed,
            self.device,
            deadline=min(filter(None, [deadline, limit and start + limit * len(group)]), default=None),
            checkpoints=self._checkpoints(group),
            progress=progress,
        )
        allowances = [Allowance()] * len(group)
        try:
            outcomes = self._outcomes(group, context, allowances, weaknesses)
        except InputError:
            raise
        except Exception as error:
            # Without the pooling, a test is weaker. So its crash is a failure in every round.
            if len(group) > 1 and not is_summed and (not self._pools or isinstance(error, NotApplicable)):
                # Retry one by one, so that only the failing capture is marked.
                apart = ["rounds that it could not test together"] if self._pools else []
                return [
                    attempt
                    for observation in group
                    for attempt in self._attack([observation], track, deadline, apart)
                ]
            outcomes = [self._failure(error)] * len(group)
        finally:
            progress(1, 1)
        seconds = time.monotonic() - start
        attempts = [
            self._attempt(*each, seconds / len(group))
            for each in zip(group, outcomes, allowances, strict=True)
        ]
        return [over_stretches(attempts, group, self._pools)] if is_summed else attempts

    @property
    def _pools(self) -> bool:
        return isinstance(self.attack, MembershipAttack) and self.attack.pools_rounds()

    def _outcomes(
        self,
        group: Sequence[Observation],
        context: AttackContext,
        allowances: list[Allowance],
        weaknesses: Sequence[str],
    ) -> list[dict[str, Any]]:
        """Run the attack, and fill in `allowances` as the attack asks for each view."""
        grant, imitator = self._grant(group), Imitator(group[0], self.seed)
        # The attack gets a copy, so that the candidates are stored as they were drawn.
        given = copy.deepcopy(replace(imitator.imitated(grant), sources={}))
        shown = [
            replace(
                observation,
                candidates=tuple(given.candidates),
                reference=tuple(given.reference),
                lineups=tuple(records for _, records in given.lineups),
                prompts=tuple(given.prompts),
                _inexact_candidates=imitator.is_inexact,
                _on_view=functools.partial(allowances.__setitem__, place),
            )
            for place, observation in enumerate(group)
        ]
        clients = ", ".join(observation.client for observation in group)
        with seeded(derive_seed(self.seed, "attack", clients, group[0].round)):
            answers = self.attack.reconstruct_many(shown, context)
        outcomes = []
        for place, (observation, found) in enumerate(zip(shown, answers, strict=True)):
            hindered = [*weaknesses, *imitator.weaknesses, *common_weaknesses(observation, allowances[place])]
            hindered += against_the_truth(observation, self.folder)
            pooled = [each.round for each in group[: place + 1]] if self._pools else []
            outcome = self._outcome(observation, found, context, grant, hindered)
            outcome |= with_reading_back(outcome, imitator, observation.tokenizer)
            outcomes.append({**outcome, "pooled_rounds": pooled})
        return outcomes

    def _failure(self, error: Exception) -> dict[str, Any]:
        if isinstance(error, NotApplicable):
            return {"status": "not_applicable", "reason": str(error)}
        out_of_memory = f"it ran out of memory on the {self.device.type} device. {LESS_MEMORY}"
        reason = out_of_memory if is_out_of_memory(error) else f"{type(error).__name__}: {error}"
        return {"status": "failed", "reason": reason}

    def _grant(self, group: Sequence[Observation]) -> Grant:
        """Candidates or prompts. From truth/, they come shuffled and unmarked."""
        if isinstance(self.attack, ExtractionAttack):
            if not (rounds := self._truths(group)):
                raise NotApplicable("truth/ has nothing on this client to take prompts from.")
            return Grant(prompts=draw_prompts(list(zip(*rounds, strict=True))))
        if not isinstance(self.attack, MembershipAttack):
            return Grant()
        listed, reference = self._files
        grant = replace(listed) if listed else self._drawn(group)
        if reference:
            tested = {tuple(each.ids) for each in grant.candidates}
            grant.reference = [each for each in reference.candidates if tuple(each.ids) not in tested]
            grant.notes = [*grant.notes, *reference.notes]
            grant.sources = grant.sources and reference.sources | grant.sources
        return grant

    @cached_property
    def _files(self) -> list[Grant | None]:
        attack = self.attack
        sources = (attack.candidates, attack.reference) if isinstance(attack, MembershipAttack) else ()
        return [read_candidates(each, self.captures.observations()[0]) if each else None for each in sources]

    def _truths(self, group: Sequence[Observation]) -> Sequence[Sequence[Truth]]:
        names, summed = group[0].contributors, [number for each in group for number in each.rounds]
        if summed:
            return truths_behind(self.folder, names, summed, summed=True) or []
        return [parts for each in group if (parts := read_truths(self.folder, names, each.round))]

    def _drawn(self, group: Sequence[Observation]) -> Grant:
        if rounds := self._truths(group):
            task, max_length = group[0].objective, group[0].training.max_length
            grant = draw_grant(list(zip(*rounds, strict=True)), max_length, task.per_token, task.is_causal)
            add_sources(grant, [each for parts in rounds for each in parts], group[0].tokenizer, max_length)
            return grant
        advice = "Name the records to test, as in --set candidates=FILE --set reference=FILE."
        if self.folder.truth(group[0].client, group[0].round).parent.exists():
            raise NotApplicable(f"truth/ has nothing on this client to draw candidates from. {advice}")
        raise InputError(f"There is no truth/ to draw the candidates of '{self.reference}' from. {advice}")

    def _outcome(
        self,
        observation: Observation,
        found: Reconstruction,
        context: AttackContext,
        grant: Grant,
        hindered: Sequence[str],
    ) -> dict[str, Any]:
        if not isinstance(found, Reconstruction):
            raise TypeError(f"reconstruct returned {type(found).__name__}, not a Reconstruction.")
        reach, weaknesses = self.attack.reach(observation), [*found.weaknesses, *hindered]
        warnings = [f"It is weak against {each}, so it may understate the leak." for each in weaknesses]
        return {
            "status": "ok",
            "steps_run": int(found.steps_run),
            "notes": [*self.caveats, *warnings, *grant.notes, *found.notes],
            "reach": reach._asdict() if reach else None,
            "weaknesses": weaknesses,
            "cut_short": bool(found.cut_short or self.caveats or context.out_of_time()),
            **recovered(found, observation.tokenizer, grant),
        }

    def _attempt(
        self, observation: Observation, outcome: dict[str, Any], allowance: Allowance, seconds: float
    ) -> Attempt:
        defenses = [short_name(entry.name) for entry in observation.defenses]
        defenses += observation._capture.uneven_defenses
        not_allowed_for = list(Counter(defenses) - Counter(allowance.defenses))
        tests_membership = isinstance(self.attack, MembershipAttack)
        extracts = isinstance(self.attack, ExtractionAttack)
        granted = ["candidates"] if tests_membership else ["prompts"] if extracts else []
        # A prompt needs no allowance for the defenses.
        not_allowed_for = [] if extracts else not_allowed_for
        return Attempt(
            attack=short_name(self.reference),
            options=self.options,
            seed=self.seed,
            signature=self.signature,
            works_when=self.attack.works_when,
            observer=self.captures.observer.name,
            client=observation.client,
            contributors=list(observation.contributors),
            round=observation.round,
            summed=bool(observation.rounds),
            max_length=observation.training.max_length,
            defenses=defenses,
            tampered=observation.tampered,
            knowledge=[*self.attack.knowledge, *granted],
            noise_share=round(allowance.noise_share, 4),
            decisive=self.attack.decisive,
            knows_no_records=self.attack.knows_no_records,
            tests_membership=tests_membership,
            trusted=[
                short_name(entry.name)
                for entry in observation.defenses
                if short_name(entry.name) in allowance.defenses and not is_shipped("defense", entry.name)
            ],
            optimizer=observation.training.optimizer if observation.training.upload == "weights" else None,
            adaptive=self.attack.adaptive and not not_allowed_for,
            not_allowed_for=not_allowed_for,
            seconds=round(seconds, 3),
            queued=self.queued,
            local_steps=observation.training.steps,
            nominal_records=None if observation.training.sampling == "poisson" else observation.records,
            **outcome,
        )

    def _checkpoints(self, group: Sequence[Observation]) -> Path:
        # The time limit is left out, so that running again with more time carries on.
        options = {name: value for name, value in self.options.items() if name != "max_seconds"}
        attacked = [(each.client, each.round) for each in group]
        return self.folder.checkpoints / _digest(
            [self.name, options, self.seed, self.captures.unknown_defenses, attacked]
        )


def _digest(values: Sequence[object]) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:16]
