"""One client of a run: its records and its files, around the client round."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from fedsim.base.errors import Refusal
from fedsim.base.files import read_tensors, sync, write_tensors
from fedsim.base.seeds import derive_seed, private_seed
from fedsim.base.tensors import Tensors, choose_device
from fedsim.client import canaries
from fedsim.client.identifiers import identifiers
from fedsim.client.round import ClientRound, Reply, Wrapper, load_weights
from fedsim.data.encoding import Encoded, as_given, encode
from fedsim.data.records import Record, Splits
from fedsim.defense.agreed import AgreedModel
from fedsim.defense.base import Client, Defense
from fedsim.defense.faults import Shapes, shapes_of
from fedsim.defense.hooks import Defenses, configure_training
from fedsim.defense.loading import Mod
from fedsim.defense.rewriting import prepare_rewriting, rewrite_record, rewrites, with_repeats
from fedsim.defense.stacking import Listed
from fedsim.models import Model, Tokenizer, trained_tensors
from fedsim.store.canaries import CanaryEvidence
from fedsim.store.folder import RunFolder
from fedsim.store.plans import ClientPlan
from fedsim.store.truth import (
    Holdings,
    Participation,
    Tallies,
    TrueRecord,
    Truth,
    draw_chance_batches,
    draw_others,
)
from fedsim.training.batches import draw_records
from fedsim.training.evaluation import Counts, evaluate
from fedsim.training.settings import Training


@functools.lru_cache(maxsize=1)
def _shared_model(plan_json: str, device: str) -> tuple[Model, Tokenizer, Shapes]:
    """Loaded once a process. Clients take turns on it, and each first loads the weights it was sent."""
    plan = AgreedModel.model_validate_json(plan_json)
    model = plan.build().to(choose_device(device))
    return model, plan.tokenizer(), shapes_of(trained_tensors(model))


def _needs_flower(mod: Mod) -> Wrapper:
    raise Refusal("a plain Flower mod runs only in a federation.")


class Participant:
    def __init__(self, plan: ClientPlan, folder: RunFolder) -> None:
        self.plan, self.folder = plan, folder
        self.splits = Splits(*(self._records(part) for part in Splits._fields))
        self.seed = derive_seed(private_seed(plan.private_seed), plan.name)
        self._marked: dict[tuple[str, Record], Record] = {}

    def in_round(self, round_number: int) -> Client:
        plan = self.plan
        client = Client(plan.name, 0, round_number, plan.rounds, plan.memory_file, AgreedModel.of(plan.model))
        return client.holding(self.splits.train)

    def answer(
        self,
        weights: Tensors,
        stack: Sequence[Listed],
        round_number: int,
        proximal_mu: float = 0.0,
        draw: int = 0,
        adapt: Callable[[Mod], Wrapper] = _needs_flower,
    ) -> Reply:
        """Train under the plan's defenses, and store the truth, who took part, and the defenses' state.

        Args:
            weights: As the server sent them.
            stack: The plan's defenses, loaded for this round alone.
            round_number: From 1.
            proximal_mu: FedProx's weight, which the server sets.
            draw: Above 0 where a repeated round must not use the batches and noise of an earlier answer.
            adapt: Lets a plain Flower mod take part.
        """
        defenses = [
            (listed.name, listed.mod if isinstance(listed.mod, Defense) else adapt(listed.mod))
            for listed in stack
        ]
        client, seed = (
            self.in_round(round_number),
            derive_seed(self.seed, "draw", draw) if draw else self.seed,
        )
        training, unbooked = self.plan.training.replace(proximal_mu=proximal_mu), client.detached()
        model, _, agreed = self._shared()
        batches = functools.partial(self._batches, defenses, round_number, seed)
        state = self._state_before(round_number)
        work = ClientRound(
            model, batches, training, client, seed, defenses, state, agreed, self.plan.examples
        )
        reply = work.answer(weights)
        self._keep_state(work.state, round_number)
        if self.plan.gradient_canaries:
            self._train_canaries(configure_training(defenses, training, unbooked), unbooked)
        return reply

    def shapes(self) -> Shapes:
        """Those of the agreed model's trained tensors."""
        return self._shared()[2]

    def evaluate(self, weights: Tensors, round_number: int) -> dict[str, Counts]:
        """Returns the totals on dev and test. The counts by label stay with the truth."""
        model, agreed = self._shared()[0], self.plan.model
        load_weights(model, weights)
        dev, test = (
            evaluate(model, self._as_given(self._encode(records), agreed.seed), agreed.task, agreed.labels)
            for records in (self.splits.dev, self.splits.test)
        )
        Tallies(dev=dev, test=test).save(self.folder.tallies(self.plan.name, round_number))
        return {"dev": dev.overall, "test": test.overall}

    def _batches(
        self, defenses: Defenses, round_number: int, seed: int, training: Training
    ) -> list[list[Encoded]]:
        plan, is_rewriting = self.plan, rewrites(defenses)
        places = draw_records([each.person for each in self.splits.train], training, round_number, seed)
        drawn = [[self.splits.train[place] for place in batch] for batch in places]

        def as_steps_see(batches: Sequence[Sequence[Record]]) -> list[list[Encoded]]:
            return [
                self._as_given(self._encode(batch), derive_seed(seed, "masks", round_number, step))
                for step, batch in enumerate(batches)
            ]

        def as_truth(batches: Sequence[Sequence[Record]]) -> list[list[TrueRecord]]:
            steps = zip(batches, places, as_steps_see(batches), strict=True)
            return [
                list(map(TrueRecord.of, batch, self._encode(batch), own_places, given))
                for batch, own_places, given in steps
            ]

        prepare_rewriting(defenses, AgreedModel.of(plan.model), self.seed)
        originals = {place: self.splits.train[place] for batch in places for place in batch}
        new = {
            place: rewrite_record(defenses, self.seed, self._with_repeats(record)) if is_rewriting else record
            for place, record in originals.items()
        }
        trained, left = [[new[place] for place in batch] for batch in places], {}
        if is_rewriting and (plan.records_participation or plan.truth_rounds):
            tokenizer, length = self._shared()[1], plan.training.max_length
            left = {
                place: identifiers(self._with_repeats(record), new[place], tokenizer, length)
                for place, record in originals.items()
            }
        if plan.records_participation:
            of_all = [each for own in left.values() for each in own] if is_rewriting else None
            Participation.of(drawn, of_all).save(self.folder.participation(plan.name, round_number))
        if plan.truth_rounds and not self.folder.holdings(plan.name).exists():
            self._write_holdings(is_rewriting)
        if round_number in plan.truth_rounds:
            truth = as_truth(drawn)
            if is_rewriting:
                truth = [
                    [
                        self._with_source(record, originals[place], rewritten=form, identifiers=left[place])
                        for record, form, place in zip(*step, strict=True)
                    ]
                    for step in zip(truth, as_truth(trained), places, strict=True)
                ]
            self._write_truth(round_number, places, truth, is_rewriting)
        return as_steps_see(trained)

    def _write_holdings(self, is_rewriting: bool) -> None:
        records = [*self.splits.train, *self._unused]
        held = list(map(TrueRecord.of, records, self._encode(records), range(len(records))))
        Holdings(
            records=list(map(self._with_source, held, records)) if is_rewriting else held,
            run_id=self.plan.model.run_id,
        ).save(self.folder.holdings(self.plan.name))

    def _write_truth(
        self, round_number: int, places: list[list[int]], batches: list[list[TrueRecord]], is_rewriting: bool
    ) -> None:
        chance = draw_chance_batches(self.splits, places, derive_seed(self.seed, "decoys", round_number))
        records = draw_others(
            self.splits, self._unused, places, derive_seed(self.seed, "others", round_number)
        )
        others = [
            TrueRecord(text="", ids=each.ids, labels=each.labels, spans=[], id=each.id, person=each.person)
            for each in self._encode(records)
        ]
        Truth(
            batches=batches,
            others=list(map(self._with_source, others, records)) if is_rewriting else others,
            chance_batches=[[each.ids for each in self._encode(batch)] for batch in chance],
            run_id=self.plan.model.run_id,
            undefended=self.plan.training,
        ).save(self.folder.truth(self.plan.name, round_number))

    def _with_source(self, true_record: TrueRecord, record: Record, **more: object) -> TrueRecord:
        source = replace(self._with_repeats(record), id="", person="", window_of="").to_json()
        return true_record.model_copy(update={"source": source, **more})

    def _with_repeats(self, record: Record) -> Record:
        """A name may be marked only where a note first has it, and come again in another window."""
        if (record.id, record) not in self._marked:
            own = self._by_person[record.person or record.id]
            self._marked |= {(each.id, each): new for each, new in zip(own, with_repeats(own), strict=True)}
        return self._marked[record.id, record]

    @functools.cached_property
    def _by_person(self) -> dict[str, list[Record]]:
        records = defaultdict(list)
        for record in (*self.splits.train, *self._unused):
            records[record.person or record.id].append(record)
        return records

    @functools.cached_property
    def _unused(self) -> list[Record]:
        return self._records("spare") or [*self.splits.dev, *self.splits.test]

    def _state_before(self, round_number: int) -> Tensors:
        """The state after the last earlier round, so that a repeated round starts from the same state."""
        earlier = [number for number in self.folder.defense_states(self.plan.name) if number < round_number]
        return read_tensors(self.folder.defense_state(self.plan.name, max(earlier))) if earlier else {}

    def _keep_state(self, state: Tensors, round_number: int) -> None:
        name = self.plan.name
        earlier = sorted(number for number in self.folder.defense_states(name) if number < round_number)
        if state or earlier:
            write_tensors(file := self.folder.defense_state(name, round_number), state)
            sync(file, file.parent)
        for number in earlier[:-1]:
            self.folder.defense_state(name, number).unlink()

    def _train_canaries(self, training: Training, client: Client) -> None:
        """`training` must come from the detached `client`: the records' own steps are booked for both."""
        file, seed = self.folder.canaries(self.plan.name), derive_seed(self.seed, "canaries")
        count = self.plan.gradient_canaries
        evidence = CanaryEvidence.load(file) if file.exists() else canaries.plant(count, seed)
        tally = evidence.tally
        # A resumed run may repeat a round that is booked only once.
        if tally.round < client.round:
            records_each = 2 if training.by_person and client.unit == "person" else 1
            canaries.train_round(
                evidence, training, client.drawn_from(training), client.round, seed, records_each
            )
            booked = [tally.booked_noise, (client.account() or {}).get("noise_multiplier")]
            tally.booked_noise = min((each for each in booked if each is not None), default=None)
            evidence.save(file)

    def _records(self, part: str) -> list[Record]:
        return list(map(Record.from_json, self.plan.records.get(part, ())))

    def _shared(self) -> tuple[Model, Tokenizer, Shapes]:
        return _shared_model(self.plan.model.model_dump_json(exclude={"run_id"}), self.plan.device)

    def _as_given(self, records: Sequence[Encoded], seed: int) -> list[Encoded]:
        return as_given(records, self._shared()[1], self.plan.model.task, seed)

    def _encode(self, records: Sequence[Record]) -> list[Encoded]:
        agreed, max_length = self.plan.model, self.plan.training.max_length
        return encode(
            records, self._shared()[1], task=agreed.task, labels=agreed.labels, max_length=max_length
        )
