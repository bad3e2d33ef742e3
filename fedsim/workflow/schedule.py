"""Which attack runs on what, and in which order. docs/attacks.md gives the plan.

Cheap and decisive attacks go first. One with `when: needed` runs only where it can change a finding.
"""

import functools
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from fedsim.attack.base import Attack
from fedsim.attack.control import write_control
from fedsim.attack.extraction import ExtractionAttack
from fedsim.attack.loading import PlannedAttack, load_attack
from fedsim.attack.membership import MembershipAttack
from fedsim.attack.observation import CaptureFolder, Observation, Wanted, everything
from fedsim.attack.observer import Observer, Server
from fedsim.attack.released import Released
from fedsim.attack.whole_training import Fellow, FellowSums, ServerSums
from fedsim.base import terminal
from fedsim.config.schema import DEFAULT_ATTACK_FOR, Config, PluginEntry
from fedsim.decision import follow_up
from fedsim.decision.gate import Gate
from fedsim.store.attack_result import CLIENT, OBSERVERS, RELEASED, SERVER
from fedsim.store.evidence import Kind
from fedsim.store.folder import RunFolder
from fedsim.store.plans import ServerPlan
from fedsim.store.results import Results
from fedsim.store.sums import MOST_STRETCHES
from fedsim.workflow.captured import Captured
from fedsim.workflow.clock import Clock
from fedsim.workflow.results import update_results
from fedsim.workflow.stage import AttackStage

# A client's first, second and last captures.
_SAMPLED = 3
_READ = "the server read this client's text, which already tells which records it holds."
_READ_AND_SLOW = (
    "the server read this client's text, and the test takes minutes on a model of this size. List `confirm`"
    " among the attacks to run it."
)
_SUM_LEAKS = "the test on all rounds together already tells which records were used."
_SETTLED = "the other attacks settled the verdict"
_TOO_LARGE = f"{_SETTLED}, and the update holds over twice as many tokens as it is known to read."
_NO_SIGNAL = f"{_SETTLED}, and it read no text from the capture that it was tried on."
_FIRST_IS_ENOUGH = f"{_SETTLED}, and the client's first capture stands for this one."
_LIKE_OTHER_ROUNDS = f"{_SETTLED}, and the client's first, second and last captures stand for this one."


@dataclass
class Schedule:
    folder: RunFolder
    stage: AttackStage
    control: bool = True
    observers: Collection[str] = OBSERVERS
    gate: Gate = field(default_factory=Gate)
    quiet: bool = False
    failures: list[str] = field(default_factory=list)
    # Each attack that ran, with the captures on which it would need its control.
    _ran: list[tuple[PlannedAttack, Wanted]] = field(default_factory=list)
    _controlled: dict[int, set[tuple[str, int]]] = field(default_factory=lambda: defaultdict(set))
    _announced: set[str] = field(default_factory=set)
    _done: set[tuple[int, str, str, int]] = field(default_factory=set)
    _skipped: set[tuple[int, str, str, int]] = field(default_factory=set)
    _results: Results | None = None

    def run(self) -> None:
        tests = [each for each in self.stage.attacks if isinstance(each.attack, MembershipAttack)]
        prompting = [each for each in self.stage.attacks if isinstance(each.attack, ExtractionAttack)]
        readers = [each for each in self.stage.attacks if each not in (*tests, *prompting)]
        observers = {*self.observers, *([self.gate.observer] if self.gate.flags else [])}
        clock, captured = self.stage.clock, self._captured
        if clock.controls_expected and all(
            map(self._is_large, filter(captured.is_first, captured.observations))
        ):
            # Such updates have a control only where the client does not leak.
            clock.controls_expected = 0
        if SERVER in observers:
            self._read_text(readers)
            self._test_membership(tests, alone=not readers)
        if RELEASED in observers:
            self._test_observer(tests, Released(), self._captured.clients)
            self._extract(prompting, by_default=any(map(_is_our_test, tests)))
        if CLIENT in observers:
            self._read_as_fellow(readers, everything_listed=SERVER not in observers or self._gates(CLIENT))
        self._run_controls()
        if SERVER in observers:
            self._settle(readers, tests)
        if CLIENT in observers:
            self._test_as_fellow(tests)
        self._serve_gate()
        self._run_controls()

    # The server.

    def _read_text(self, readers: Sequence[PlannedAttack]) -> None:
        cheap = list(filter(self._is_quick, readers))
        self._attack(cheap)
        # Under a time limit, the tests of membership must get their turn.
        self._attack([each for each in readers if not _if_needed(each)], time_share=0.5)
        for planned in (each for each in readers if _if_needed(each) and each not in cheap):
            promising = functools.partial(self._is_promising, planned)
            self._attack([planned], _all_of(promising, self._captured.is_probe), time_share=0.5)
            fruitless = self._captured.all_among(
                follow_up.leaking_but_unread(self.results, planned.entry.name)
            )
            self._attack([planned], _all_of(promising, _not(fruitless)), time_share=0.5)
            self._skip([planned], _all_of(promising, fruitless), _NO_SIGNAL)

    def _test_membership(self, tests: Sequence[PlannedAttack], alone: bool) -> None:
        listed = [each for each in tests if alone or not _if_needed(each)]
        self._attack(listed)
        self._attack(listed, observer=ServerSums())
        if waiting := [each for each in tests if each not in listed]:
            read = follow_up.read_in_full(self.results.attacks)
            self._test_server(waiting, self._captured.with_truth - read)
            self._skip(waiting, self._captured.all_among(read), _READ)

    def _test_server(self, tests: Sequence[PlannedAttack], clients: Collection[str]) -> None:
        wanted = self._captured.among(clients)
        self._attack(tests, wanted, ServerSums())
        # A sum can drown one round that a defense left open, so an all-clear needs single rounds too.
        unconfirmed = self._captured.among(set(clients) - follow_up.confirmed(self.results.attacks))
        is_spared = _all_of(
            self._captured.all_among(follow_up.leaking(self.results)), _not(self._captured.is_first)
        )
        self._attack(tests, _all_of(unconfirmed, self._captured.is_sampled, _not(is_spared)))
        self._skip(tests, _all_of(wanted, _not(unconfirmed)), _SUM_LEAKS)
        self._skip(tests, _all_of(unconfirmed, is_spared), _FIRST_IS_ENOUGH)

    def _settle(self, readers: Sequence[PlannedAttack], tests: Sequence[PlannedAttack]) -> None:
        """What was put off runs after all where the verdict is still open."""
        for planned in (each for each in readers if _if_needed(each) and not self._is_quick(each)):
            is_open = self._captured.among(follow_up.undecided(self.results))
            self._attack([planned], _all_of(is_open, self._captured.is_sampled))
            self._skip([planned], self._captured.is_sampled, _TOO_LARGE)
            self._skip([planned], _not(self._captured.is_sampled), _LIKE_OTHER_ROUNDS)
        if not tests and self.control:
            # No client gets `no leak found` without such a test, whichever attacks were listed.
            self._test_server([_default("membership")], follow_up.lacking_only_membership(self.results))

    # The other observers. They face fedsim's own attacks, which need no settings that only a server knows.

    def _read_as_fellow(self, readers: Sequence[PlannedAttack], everything_listed: bool) -> None:
        words = DEFAULT_ATTACK_FOR["tokens"]["name"]
        chosen = [each for each in readers if everything_listed or each.entry.name == words]
        self._attack([each for each in chosen if not each.attack.knowledge], observer=Fellow())

    def _test_as_fellow(self, tests: Sequence[PlannedAttack]) -> None:
        clients = follow_up.undecided(self.results, CLIENT)
        if SERVER not in self.observers or self._gates(CLIENT):
            clients = self._captured.clients
        self._test_observer(tests, FellowSums(), clients)

    def _test_observer(
        self, tests: Sequence[PlannedAttack], observer: Observer, clients: Collection[str]
    ) -> None:
        ours, is_gated = list(filter(_is_our_test, tests)), self._gates(observer.name)
        ours = ours[:1] or ([_default("membership")] if is_gated else [])
        clients = {each for each in clients if each in self._captured.with_truth}
        if ours and _if_needed(ours[0]) and not is_gated and self._captured.is_slow_model:
            read = follow_up.read_in_full(self.results.attacks) & clients
            self._skip(ours, self._captured.among(read), _READ_AND_SLOW, observer)
            clients -= read
        self._attack(ours, self._captured.among(clients), observer)

    def _extract(self, listed: Sequence[PlannedAttack], by_default: bool) -> None:
        if not listed and by_default and CaptureFolder(self.folder.captures).plan.objective.is_causal:
            listed = [_default("extraction")]
        self._attack(listed, self._captured.among(self._captured.with_truth), Released())

    def _serve_gate(self) -> None:
        """A gate on a score needs an attack that gives it."""
        for kinds in self.gate.needs if self.gate.observer == SERVER else ():
            lacking = self._captured.clients - follow_up.served(self.results.attacks, SERVER, kinds)
            name = DEFAULT_ATTACK_FOR[kinds[-1]]["name"]
            listed = (each for each in self.stage.attacks if each.entry.name == name)
            planned = next(listed, None) or _default(kinds[-1])
            self._attack([planned], self._captured.among(lacking))
            if kinds == ("membership",):
                self._attack([planned], self._captured.among(lacking), ServerSums())

    # The control.

    def _run_controls(self) -> None:
        """For a client that leaks, the control is only a comparison. It is left out where it costs much."""
        if not self.control:
            return
        leaks = self._captured.all_among(follow_up.leaking(self.results))

        def is_worth_it(planned: PlannedAttack, each: Observation) -> bool:
            if not _if_needed(planned):
                return True
            in_time = self.stage.clock.allowed != 0
            return in_time and self._captured.is_sampled(each) and not (leaks(each) and self._is_large(each))

        pending: dict[int, tuple[PlannedAttack, set[tuple[str, int]]]] = {}
        for planned, wanted in self._ran:
            chosen = (
                each for each in self._captured.observations if wanted(each) and is_worth_it(planned, each)
            )
            pairs = {(name, each.round) for each in chosen for name in each.contributors}
            pairs -= self._controlled[id(planned)]
            self._controlled[id(planned)] |= pairs
            pending.setdefault(id(planned), (planned, set()))[1].update(pairs)
        needed = {pair for _, pairs in pending.values() for pair in pairs}
        if not needed or not write_control(
            self.folder, self.stage.load_code, self.stage.device, _holding(needed)
        ):
            return
        terminal.say("The control: the same attacks on the same batches, undefended")
        for planned, pairs in pending.values():
            stage = replace(self.stage, attacks=[planned], resume=True, is_quick=self._is_quick(planned))
            self.failures += [f"Control: {line}" for line in stage.run(self.folder.control, _holding(pairs))]
        self._results = None

    # Running and skipping.

    def _attack(
        self,
        attacks: Sequence[PlannedAttack],
        wanted: Wanted = everything,
        observer: Observer | None = None,
        time_share: float = 1.0,
    ) -> None:
        if not attacks:
            return
        observer = observer or Server()
        seen = CaptureFolder(self.folder.captures, observer=observer).observations()
        keys = {
            (id(planned), observer.label, each.client, each.round)
            for planned in attacks
            for each in filter(wanted, seen)
        }
        fresh = {key[2:] for key in keys - self._done}
        if not fresh:
            return
        self._done |= keys
        is_quick = all(map(self._is_quick, attacks))
        stage = replace(
            self.stage, attacks=attacks, observer=observer, time_share=time_share, is_quick=is_quick
        )
        self.failures += stage.run(self.folder, _one_of(fresh))
        names = {name for each in seen if (each.client, each.round) in fresh for name in each.contributors}
        if isinstance(observer, Server):
            self._ran += [(each, _one_of(fresh)) for each in attacks]
        elif any(each.rounds for each in seen):
            first = _holding(
                {(name, rounds[0]) for name, rounds in self._captured.rounds.items() if name in names}
            )
            self._ran += [(each, first) for each in attacks if not isinstance(each.attack, ExtractionAttack)]
        self._results = None
        self._announce()

    def _skip(
        self, attacks: Sequence[PlannedAttack], wanted: Wanted, reason: str, observer: Observer | None = None
    ) -> None:
        """What was attacked, or skipped for an earlier reason, stays as it is."""
        if not attacks:
            return
        observer = observer or Server()
        seen = list(filter(wanted, CaptureFolder(self.folder.captures, observer=observer).observations()))
        for planned in attacks:
            keys = {(id(planned), observer.label, each.client, each.round) for each in seen}
            if left := {key[2:] for key in keys - self._done - self._skipped}:
                self._skipped |= keys
                stage = replace(self.stage, attacks=[planned], observer=observer)
                stage.skip(self.folder, _one_of(left), reason)
                self._results = None

    def _announce(self) -> None:
        """No later attack takes a leak back."""
        settled = follow_up.leaking(self.results) - self._announced
        self._announced |= settled
        for verdict in (each for each in self.results.verdicts if each.client in settled and not self.quiet):
            terminal.say(f"Settled: {verdict.client} leaks. {verdict.reasons[0]}", "bold")

    # What is known.

    @property
    def results(self) -> Results:
        self._results = self._results or update_results(self.folder)
        return self._results

    @functools.cached_property
    def _captured(self) -> Captured:
        return Captured(self.folder)

    def _gates(self, observer: str) -> bool:
        return bool(self.gate.flags) and self.gate.observer == observer

    def _is_quick(self, planned: PlannedAttack) -> bool:
        """An attack with a reach searches, and one without reads its answer off the update."""
        searches = type(planned.attack).reach is not Attack.reach
        return (
            _if_needed(planned)
            and not searches
            and not isinstance(planned.attack, MembershipAttack | ExtractionAttack)
        )

    def _is_promising(self, planned: PlannedAttack, observation: Observation) -> bool:
        return self._captured.is_sampled(observation) and not self._captured.is_beyond(planned, observation)

    def _is_large(self, observation: Observation) -> bool:
        return self._captured.is_beyond(_default("text"), observation)


def expect_attacks(clock: Clock, plan: ServerPlan, attacks: Sequence[PlannedAttack], config: Config) -> None:
    """Tell the clock how many updates the attacks that take time will most likely be run on."""
    captures = 1 if plan.capture_only else len(plan.capture_rounds)
    is_defended = any([config.defenses, *(each.defenses for each in config.clients.values())])
    count = captures * sum(not _if_needed(each) for each in attacks)
    if any(map(_if_needed, attacks)):
        is_read = config.upload == "gradients" and not is_defended
        # Where the text is not read, the stretches and the released model are tested.
        count += min(captures, _SAMPLED) if is_read else min(plan.rounds, MOST_STRETCHES) + 1
    clock.updates_expected = count * (1 if plan.masking else len(plan.clients))
    clock.controls_expected = clock.updates_expected if config.control and is_defended else 0


def _is_our_test(planned: PlannedAttack) -> bool:
    entry = planned.entry
    return entry.name == DEFAULT_ATTACK_FOR["membership"]["name"] and not entry.options.get("candidates")


def _if_needed(planned: PlannedAttack) -> bool:
    return planned.attack.when == "needed"


def _all_of(*conditions: Wanted) -> Wanted:
    return lambda each: all(holds(each) for holds in conditions)


def _not(wanted: Wanted) -> Wanted:
    return lambda each: not wanted(each)


def _one_of(updates: Collection[tuple[str, int]]) -> Wanted:
    return lambda each: (each.client, each.round) in updates


def _holding(pairs: Collection[tuple[str, int]]) -> Wanted:
    """Updates that hold one of these clients' rounds."""
    return lambda each: any((name, each.round) in pairs for name in each.contributors)


@functools.cache
def _default(kind: Kind) -> PlannedAttack:
    entry = PluginEntry.model_validate(DEFAULT_ATTACK_FOR[kind])
    return PlannedAttack(entry, load_attack(entry), [])
