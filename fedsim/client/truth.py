"""What a client writes to truth/: its records, who took part in each round, and the captured batches."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from fedsim.base.seeds import derive_seed
from fedsim.client.identifiers import Marks, identifiers
from fedsim.data.encoding import Encoded
from fedsim.data.records import Record, Splits
from fedsim.models import Tokenizer
from fedsim.store.folder import RunFolder
from fedsim.store.plans import ClientPlan
from fedsim.store.truth import Holdings, Participation, TrueRecord, Truth, draw_chance_batches, draw_others

Places = list[list[int]]


@dataclass(frozen=True)
class TruthWriter:
    plan: ClientPlan
    folder: RunFolder
    splits: Splits
    # The records that the client keeps out of training.
    unused: list[Record]
    seed: int
    tokenizer: Tokenizer
    encode: Callable[[Sequence[Record]], list[Encoded]]
    # None where no defense rewrites records.
    marks: Marks | None

    def write(
        self,
        round_number: int,
        places: Places,
        trained: Mapping[int, Record],
        as_steps_see: Callable[[Sequence[Sequence[Record]]], list[list[Encoded]]],
    ) -> None:
        """`trained` has what the model gets of the training record at each of `places`."""
        plan, train = self.plan, self.splits.train
        if not plan.records_participation and not plan.truth_rounds:
            return
        drawn = [[train[place] for place in batch] for batch in places]
        left = {
            place: identifiers(self.marks.of(train[place]), record, self.tokenizer, plan.training.max_length)
            for place, record in trained.items()
            if self.marks
        }

        def as_truth(batches: Sequence[Sequence[Record]]) -> list[list[TrueRecord]]:
            steps = zip(batches, places, as_steps_see(batches), strict=True)
            return [
                list(map(TrueRecord.of, batch, self.encode(batch), own_places, given))
                for batch, own_places, given in steps
            ]

        if plan.records_participation:
            of_all = [each for own in left.values() for each in own] if self.marks else None
            Participation.of(drawn, of_all).save(self.folder.participation(plan.name, round_number))
        if plan.truth_rounds and not self.folder.holdings(plan.name).exists():
            self._write_holdings()
        if round_number not in plan.truth_rounds:
            return
        batches = as_truth(drawn)
        if self.marks:
            forms = as_truth([[trained[place] for place in batch] for batch in places])
            batches = [
                [
                    self._with_source(record, train[place], rewritten=form, identifiers=left[place])
                    for record, form, place in zip(*step, strict=True)
                ]
                for step in zip(batches, forms, places, strict=True)
            ]
        self._write_round(round_number, places, batches)

    def _write_holdings(self) -> None:
        records = [*self.splits.train, *self.unused]
        held = map(TrueRecord.of, records, self.encode(records), range(len(records)))
        Holdings(records=list(map(self._with_source, held, records)), run_id=self.plan.model.run_id).save(
            self.folder.holdings(self.plan.name)
        )

    def _write_round(self, round_number: int, places: Places, batches: list[list[TrueRecord]]) -> None:
        chance = draw_chance_batches(self.splits, places, derive_seed(self.seed, "decoys", round_number))
        records = draw_others(
            self.splits, self.unused, places, derive_seed(self.seed, "others", round_number)
        )
        others = (
            TrueRecord(text="", ids=each.ids, labels=each.labels, spans=[], id=each.id, person=each.person)
            for each in self.encode(records)
        )
        Truth(
            batches=batches,
            others=list(map(self._with_source, others, records)),
            chance_batches=[[each.ids for each in self.encode(batch)] for batch in chance],
            run_id=self.plan.model.run_id,
            undefended=self.plan.training,
        ).save(self.folder.truth(self.plan.name, round_number))

    def _with_source(self, true_record: TrueRecord, record: Record, **more: object) -> TrueRecord:
        if not self.marks:
            return true_record
        source = replace(self.marks.of(record), id="", person="", window_of="").to_json()
        return true_record.model_copy(update={"source": source, **more})
