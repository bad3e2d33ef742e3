"""One client of a run: its data, and what it does with a model."""

import functools
from collections.abc import Sequence

from fedsim.base.seeds import derive_seed, private_seed
from fedsim.base.tensors import Tensors, choose_device
from fedsim.client import canaries
from fedsim.data.encoding import Encoded, as_given, encode
from fedsim.data.records import Record, Splits
from fedsim.defense.agreed import AgreedModel
from fedsim.defense.base import PRIVACY, Client
from fedsim.models import Model, Tokenizer, trained_tensors
from fedsim.models.building import fit_head
from fedsim.store.canaries import CanaryEvidence
from fedsim.store.folder import RunFolder
from fedsim.store.plans import ClientPlan
from fedsim.store.truth import TrueRecord, Truth, draw_decoys, draw_others
from fedsim.training.batches import Batch, draw_batches
from fedsim.training.evaluation import Tally, evaluate
from fedsim.training.local import train_locally
from fedsim.training.settings import Training

Shapes = dict[str, tuple[int, ...]]


@functools.lru_cache(maxsize=1)
def _shared_model(plan_json: str, device: str) -> tuple[Model, Tokenizer, Shapes]:
    """Loaded once a process. Clients take turns on it, and each first loads the weights it was sent."""
    plan = AgreedModel.model_validate_json(plan_json)
    model = plan.build().to(choose_device(device))
    return (
        model,
        plan.tokenizer(),
        {name: tuple(tensor.shape) for name, tensor in trained_tensors(model).items()},
    )


class Participant:
    def __init__(self, plan: ClientPlan, folder: RunFolder) -> None:
        self.plan, self.folder = plan, folder
        self.splits = Splits(
            *([Record.from_json(row) for row in plan.records[part]] for part in Splits._fields)
        )
        self.seed = derive_seed(private_seed(plan.private_seed), plan.name)

    def in_round(self, round_number: int) -> Client:
        plan = self.plan
        return Client(
            plan.name,
            len(self.splits.train),
            round_number,
            plan.rounds,
            plan.memory_file,
            AgreedModel.of(plan.model),
        )

    def seed_of(self, draw: int) -> int:
        return derive_seed(self.seed, "draw", draw) if draw else self.seed

    def train(self, weights: Tensors, training: Training, round_number: int, draw: int = 0) -> Tensors:
        model, seed = self._model_with(weights), self.seed_of(draw)
        drawn = draw_batches(len(self.splits.train), training, round_number, seed)
        records = [[self.splits.train[index] for index in batch] for batch in drawn]
        encoded = [self._encode(batch) for batch in records]
        given = [
            self._as_given(batch, derive_seed(seed, "masks", round_number, step))
            for step, batch in enumerate(encoded)
        ]
        if round_number in self.plan.truth_rounds:
            decoys = draw_decoys(self.splits, drawn, derive_seed(self.seed, "decoys", round_number))
            spare = list(map(Record.from_json, self.plan.records.get("spare", ())))
            others = draw_others(self.splits, spare, drawn, derive_seed(self.seed, "others", round_number))
            Truth(
                batches=[
                    list(map(TrueRecord.of, *batch))
                    for batch in zip(records, encoded, drawn, given, strict=True)
                ],
                others=[TrueRecord.bare(each.ids, each.labels) for each in self._encode(others)],
                decoys=[[decoy.ids for decoy in self._encode(draw)] for draw in decoys],
                run_id=self.plan.model.run_id,
                undefended=self.plan.training,
            ).save(self.folder.truth(self.plan.name, round_number))
        batches = [Batch.of(batch, model) for batch in given]
        return train_locally(model, batches, training, derive_seed(seed, "train", round_number))

    def train_canaries(self, training: Training, client: Client) -> None:
        """`training` must come from the detached `client`: the records' own steps are booked for both."""
        file, seed = self.folder.canaries(self.plan.name), derive_seed(self.seed, "canaries")
        count = self.plan.gradient_canaries
        evidence = CanaryEvidence.load(file) if file.exists() else canaries.plant(count, seed)
        tally = evidence.tally
        # A resumed run may repeat a round that is booked only once.
        if tally.round < client.round:
            canaries.train_round(evidence, training, client.records, client.round, seed)
            booked = [tally.booked_noise, (client.recall(PRIVACY) or {}).get("noise_multiplier")]
            tally.booked_noise = min((each for each in booked if each is not None), default=None)
            evidence.save(file)

    def evaluate(self, weights: Tensors) -> dict[str, Tally]:
        model, agreed = self._model_with(weights), self.plan.model
        return {
            part: evaluate(
                model, self._as_given(self._encode(records), agreed.seed), agreed.task, agreed.labels
            )
            for part, records in (("dev", self.splits.dev), ("test", self.splits.test))
        }

    @property
    def agreed_shapes(self) -> Shapes:
        return self._shared()[2]

    def _shared(self) -> tuple[Model, Tokenizer, Shapes]:
        return _shared_model(self.plan.model.model_dump_json(exclude={"run_id"}), self.plan.device)

    def _model_with(self, weights: Tensors) -> Model:
        model = self._shared()[0]
        if unexpected := sorted(weights.keys() ^ trained_tensors(model).keys()):
            raise ValueError(
                f"the server's tensors do not fit the agreed model, starting with {unexpected[0]}."
            )
        fit_head(model, weights)
        model.load_state_dict(weights, strict=False)
        return model

    def _as_given(self, records: Sequence[Encoded], seed: int) -> list[Encoded]:
        return as_given(records, self._shared()[1], self.plan.model.task, seed)

    def _encode(self, records: Sequence[Record]) -> list[Encoded]:
        agreed, max_length = self.plan.model, self.plan.training.max_length
        return encode(
            records, self._shared()[1], task=agreed.task, labels=agreed.labels, max_length=max_length
        )
