"""One client's round. The ClientApp, the control, the checks before a run and the benchmarks all call it."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from fedsim.base.errors import Refusal
from fedsim.base.seeds import derive_seed, seeded_globals
from fedsim.base.tensors import Tensors
from fedsim.data.encoding import Encoded
from fedsim.defense.base import Client, Defense, overrides
from fedsim.defense.faults import Shapes, shapes_of, update_fault
from fedsim.defense.hooks import (
    Defenses,
    blaming,
    collect_states,
    configure_training,
    load_states,
    protect_reply,
    record_loss,
)
from fedsim.models import Model, trained_tensors
from fedsim.models.building import fit_head
from fedsim.training.batches import Batch
from fedsim.training.local import train_locally
from fedsim.training.settings import Training


@dataclass(frozen=True)
class Reply:
    # The gradients or the weights, on the CPU. Weights may be views of the model's own tensors.
    tensors: Tensors
    # The settings once the defenses have changed them.
    training: Training
    # What it weighs in the server's mean. It is fixed before the run, so it tells nothing of the batch.
    examples: int


Train = Callable[[Tensors], Reply]
# What a plain Flower mod becomes: it gets the weights, and the rest of the round as a function.
Wrapper = Callable[[Tensors, Train], Reply]


@dataclass
class ClientRound:
    """Configure, admit the model, train on the batches, protect the update and keep the state.

    Args:
        model: It is given the weights that were sent, and is trained in place.
        batches: Gives each local step's records, for the settings that the defenses leave.
        training: The settings without the defenses.
        client: Its name, its round and its memory.
        seed: Private. Dropout and the defenses' draws follow it and the round.
        defenses: Each a Defense or a Wrapper. The first is the first to touch the update.
        state: The defenses' tensors from the client's last round. `answer` replaces them.
        agreed: The proper shapes of the weights. None: the model's.
        examples: What the reply weighs. None: its batch size.
    """

    model: Model
    batches: Callable[[Training], Sequence[Sequence[Encoded]]]
    training: Training
    client: Client
    seed: int
    defenses: Defenses = ()
    state: Tensors = field(default_factory=dict)
    agreed: Shapes | None = None
    examples: int | None = None

    def answer(self, weights: Tensors) -> Reply:
        """Raises DefenseError if a defense fails, so that nothing is ever sent undefended."""
        seed = derive_seed(self.seed, "mods", self.client.round)
        # Plain mods, Flower's among them, draw from the global generators.
        with seeded_globals(seed):
            load_states(self.defenses, self.state)
            train: Train = functools.partial(
                self._train, configure_training(self.defenses, self.training, self.client)
            )
            for place, (name, defense) in enumerate(self.defenses):
                train = functools.partial(self._defend, name, defense, derive_seed(seed, "mod", place), train)
            reply = train(weights)
            self.state = collect_states(self.defenses)
        return reply

    def _defend(self, name: str, defense: object, seed: int, train: Train, weights: Tensors) -> Reply:
        if not isinstance(defense, Defense):
            assert callable(defense)
            return _wrap(name, defense, train, weights)
        with blaming(name):
            defense.admit(weights, self.agreed or shapes_of(trained_tensors(self.model)))
        reply = train(weights)
        if not overrides(defense, "protect"):
            return reply
        start = weights if reply.training.upload == "weights" else {}
        with blaming(name):
            return replace(reply, tensors=protect_reply(defense, reply.tensors, start, seed))

    def _train(self, training: Training, weights: Tensors) -> Reply:
        load_weights(self.model, weights)
        loss = record_loss(self.defenses)
        batches = [replace(Batch.of(each, self.model), record_loss=loss) for each in self.batches(training)]
        seed = derive_seed(self.seed, "train", self.client.round)
        tensors = {
            name: tensor.cpu() for name, tensor in train_locally(self.model, batches, training, seed).items()
        }
        if fault := update_fault(shapes_of(weights), tensors):
            raise Refusal(f"training failed: {fault} A lower learning rate may help.")
        return Reply(tensors, training, self.examples or training.batch_size)


def load_weights(model: Model, weights: Tensors) -> None:
    if unexpected := sorted(weights.keys() ^ trained_tensors(model).keys()):
        raise Refusal(f"the server's tensors do not fit the agreed model, starting with {unexpected[0]}.")
    fit_head(model, weights)
    model.load_state_dict(weights, strict=False)


def _wrap(name: str, wrapper: Wrapper, train: Train, weights: Tensors) -> Reply:
    """A failure inside the wrapper is raised even if the wrapper caught it, and is not blamed on it."""
    failures: list[Exception] = []

    def watched(weights: Tensors) -> Reply:
        try:
            return train(weights)
        except Exception as error:
            failures.append(error)
            raise

    try:
        with blaming(name):
            reply = wrapper(weights, watched)
            if fault := update_fault(shapes_of(weights), reply.tensors):
                raise Refusal(fault)
    finally:
        if failures:
            raise failures[0]
    return reply
