"""One client of a run: its records and its files, around the client round."""

import functools
from collections.abc import Callable, Sequence

from fedsim.base.errors import Refusal
from fedsim.base.files import read_tensors, sync, write_tensors
from fedsim.base.seeds import derive_seed, private_seed
from fedsim.base.tensors import Tensors, choose_device
from fedsim.client import canaries
from fedsim.client.identifiers import Marks
from fedsim.client.round import ClientRound, Reply, Wrapper, load_weights
from fedsim.client.truth import TruthWriter
from fedsim.data.encoding import Encoded, as_given, encode
from fedsim.data.records import Record, Splits
from fedsim.defense.agreed import AgreedModel
from fedsim.defense.base import Client, Defense
from fedsim.defense.faults import Shapes, shapes_of
from fedsim.defense.hooks import Defenses, configure_training
from fedsim.defense.loading import Mod
from fedsim.defense.rewriting import prepare_rewriting, rewrite_record, rewrites
from fedsim.defense.stacking import Listed
from fedsim.models import Model, Tokenizer, trained_tensors
from fedsim.models.building import task_of
from fedsim.store.canaries import CanaryEvidence
from fedsim.store.folder import RunFolder
from fedsim.store.plans import ClientPlan
from fedsim.store.truth import LossTallies, Tallies
from fedsim.training.batches import draw_records
from fedsim.training.evaluation import Counts, evaluate
from fedsim.training.perplexity import Losses, LossTally, measure_losses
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

    def evaluate(self, weights: Tensors, round_number: int) -> dict[str, Counts] | dict[str, Losses]:
        """Returns the totals on dev and test. The counts by label stay with the truth."""
        model, agreed = self._shared()[0], self.plan.model
        load_weights(model, weights)
        if task_of(model).is_causal:
            return self._measure_losses(model, round_number)
        dev, test = (
            evaluate(model, self._as_given(self._encode(records), agreed.seed), agreed.task, agreed.labels)
            for records in (self.splits.dev, self.splits.test)
        )
        Tallies(dev=dev, test=test).save(self.folder.tallies(self.plan.name, round_number))
        return {"dev": dev.overall, "test": test.overall}

    def _measure_losses(self, model: Model, round_number: int) -> dict[str, Losses]:
        parts = [self._encode(records) for records in (self.splits.dev, self.splits.test)]
        files = (self.folder.tallies(self.plan.name, number) for number in range(1, round_number))
        if earlier := next((LossTallies.load(file) for file in files if file.exists()), None):
            of_base = [earlier.dev.of_base, earlier.test.of_base]
        else:
            # Without the tunings, since a new prompt is random and makes the model worse.
            base = AgreedModel.of(self.plan.model).model_copy(update={"tunings": ()}).build().to(model.device)
            of_base = [measure_losses(base, records) for records in parts]
        dev, test = map(LossTally, (measure_losses(model, records) for records in parts), of_base)
        LossTallies(dev=dev, test=test).save(self.folder.tallies(self.plan.name, round_number))
        return {"dev": dev.overall, "test": test.overall}

    def _batches(
        self, defenses: Defenses, round_number: int, seed: int, training: Training
    ) -> list[list[Encoded]]:
        train = self.splits.train
        places = draw_records([each.person for each in train], training, round_number, seed)
        trained = {place: train[place] for batch in places for place in batch}
        if marks := self._marks if rewrites(defenses) else None:
            prepare_rewriting(defenses, AgreedModel.of(self.plan.model), self.seed)
            trained = {
                place: rewrite_record(defenses, self.seed, marks.of(each)) for place, each in trained.items()
            }

        def as_steps_see(batches: Sequence[Sequence[Record]]) -> list[list[Encoded]]:
            return [
                self._as_given(self._encode(batch), derive_seed(seed, "masks", round_number, step))
                for step, batch in enumerate(batches)
            ]

        writer = TruthWriter(
            self.plan,
            self.folder,
            self.splits,
            self._unused,
            self.seed,
            self._shared()[1],
            self._encode,
            marks,
        )
        writer.write(round_number, places, trained, as_steps_see)
        return as_steps_see([[trained[place] for place in batch] for batch in places])

    @functools.cached_property
    def _marks(self) -> Marks:
        return Marks([*self.splits.train, *self._unused])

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
