"""One client's round without Flower, stored as a run stores it. For tests, benchmarks and notebooks."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from fedsim.attack.base import Attack
from fedsim.base.tensors import Tensors
from fedsim.client.participant import Participant
from fedsim.config.schema import Device, PluginEntry
from fedsim.data.records import Record, with_ids
from fedsim.defense.agreed import AgreedModel
from fedsim.defense.base import Tuning
from fedsim.defense.stacking import load_stack
from fedsim.models import trained_tensors
from fedsim.store.captures import CaptureWriter, Sender
from fedsim.store.folder import RunFolder
from fedsim.store.plans import ClientPlan
from fedsim.store.sums import SUMS_FOLDER, Index, Sums
from fedsim.training.local import make_optimizer
from fedsim.training.settings import Training


class LocalRun:
    """Rounds on `model`. Of the defenses, only subclasses of Defense can run here."""

    def __init__(
        self,
        path: Path,
        model: AgreedModel,
        defenses: Sequence[PluginEntry] = (),
        rounds: int = 1,
        device: Device = "auto",
    ) -> None:
        self.folder, self.stack = RunFolder(path), load_stack(defenses)
        self.round, self._rounds, self._device = 1, rounds, device
        tunings = tuple(listed.entry for listed in self.stack if isinstance(listed.mod, Tuning))
        self.plan = model.model_copy(update={"tunings": tunings})
        self._writer = CaptureWriter(self.folder.captures, self.plan.run_id)
        built = self.plan.build()
        self._weights = {name: tensor.detach() for name, tensor in trained_tensors(built).items()}
        self._tampered: Tensors | None = None
        self._writer.write_model(self.plan, built, self.plan.tokenizer())
        self._sent = self._writer.write_sent(1, self._weights)

    def capture(
        self,
        client: str,
        records: Sequence[Record],
        training: Training,
        others: Sequence[Record] = (),
        seed: int = 0,
    ) -> Tensors:
        """Train on `records`, and store the truth and the reply it returns. `others` are never trained on."""
        training, sent = self._reply(client, records, training, others, seed)
        self._store((client,), training, sent)
        return sent

    def capture_mean(
        self, clients: Mapping[str, Sequence[Record]], training: Training, seed: int = 0
    ) -> None:
        """Store only the mean of the clients' replies, which is what secure aggregation shows."""
        mean: Tensors = {}
        for client, records in clients.items():
            used, sent = self._reply(client, records, training, (), seed)
            mean = {name: mean.get(name, 0) + tensor.double() / len(clients) for name, tensor in sent.items()}
        self._store(tuple(clients), used, {name: tensor.float() for name, tensor in mean.items()})

    def next_round(self, weights: Tensors) -> None:
        """Have later captures answer `weights`."""
        self.round, self._weights, self._tampered = self.round + 1, weights, None
        self._sent = self._writer.write_sent(self.round, weights)

    def _store(self, contributors: tuple[str, ...], training: Training, sent: Tensors) -> None:
        entries = tuple(listed.entry for listed in self.stack)
        self._writer.write_reply(self._sent, [Sender(name, training, entries) for name in contributors], sent)
        # It keeps no sums, but a verdict needs the rounds in which each client sent.
        known = Sums(self.folder.captures).index.sent
        rounds = {name: tuple(sorted({*known.get(name, ()), self.round})) for name in contributors}
        Index(sent=known | rounds).save(self.folder.captures / SUMS_FOLDER / f"r{self.round}.json")

    def tamper(self, attack: Attack, round_number: int = 1) -> None:
        """Have later captures answer the model as `attack` would send it."""
        self._tampered = attack.tamper(
            {name: tensor.clone() for name, tensor in self._weights.items()}, round_number
        )
        self._sent = self._writer.write_sent(self.round, self._tampered, tampered=True)

    def warm_up(self, batches: Sequence[Sequence[Record]], lr: float) -> None:
        """Take a FedSGD step with Adam on each batch, so that captures show a later round's model."""
        optimizer = make_optimizer("adam", self._weights.values(), lr)
        for seed, records in enumerate(batches):
            _, gradients = self._reply("warm-up", records, Training(batch_size=len(records)), (), seed)
            for name, tensor in self._weights.items():
                tensor.grad = gradients[name]
            optimizer.step()
        self._sent = self._writer.write_sent(self.round, self._weights)

    def _reply(
        self, client: str, records: Sequence[Record], training: Training, others: Sequence[Record], seed: int
    ) -> tuple[Training, Tensors]:
        entries = tuple(listed.entry for listed in self.stack)
        numbered = with_ids([*records, *others])
        parts = {"train": numbered[: len(records)], "dev": numbered[len(records) :], "test": []}
        plan = ClientPlan(
            name=client,
            model=self.plan,
            training=training,
            defenses=entries,
            rounds=self._rounds,
            truth_rounds=(self.round,),
            device=self._device,
            private_seed=seed,
            memory_file=self.folder.client_memories / f"{client}.json",
            records={
                part: [record.to_json() for record in part_records] for part, part_records in parts.items()
            },
        )
        weights, stack = self._tampered or self._weights, load_stack(plan.defenses)
        reply = Participant(plan, self.folder).answer(weights, stack, self.round)
        if training.upload == "gradients":
            return reply.training, reply.tensors
        # The weights may be views of the model, which the next round changes.
        return reply.training, {name: tensor.clone() for name, tensor in reply.tensors.items()}
