"""What a run takes of disk and memory, estimated before it starts."""

import shutil
import statistics
from collections.abc import Sequence
from pathlib import Path

from fedsim.base.errors import InputError
from fedsim.base.limits import free_memory, memory_limit
from fedsim.config.schema import Config
from fedsim.data.records import Record
from fedsim.defense.stacking import client_stack, reports_epsilon
from fedsim.models import Model, Tokenizer, trained_tensors
from fedsim.planning.resources import BackendConfig, backend_for
from fedsim.store.plans import ServerPlan, Stored
from fedsim.training.settings import Training

_GB = 1e9
# A defense that computes the gradient itself takes a batch in parts.
_TOKENS_PER_PART = 1024
_LIBRARIES, _RAY, _FLOWER_DAEMONS = 0.6 * _GB, 0.4 * _GB, 0.2 * _GB
_OPTIMISER_COPIES = {"fedavg": 0, "fedprox": 0, "fedadam": 3, "fedyogi": 3, "fedadagrad": 3}


class Footprint(Stored):
    # In bytes.
    trained: int
    frozen: int
    # The activations of the largest client's typical batch.
    activations: int
    # What the work grows with: the weights that each token passes, and the tokens in a record and an update.
    encoder_weights: int
    record_tokens: int
    tokens: int

    @property
    def model(self) -> int:
        return self.trained + self.frozen

    @property
    def unsent(self) -> int:
        return self.frozen + self.activations


def measure_footprint(
    model: Model, tokenizer: Tokenizer, clients: Sequence[tuple[Training, Sequence[Record]]]
) -> Footprint:
    config, lengths, activations, tokens = model.config, [0], [0], [0]
    for training, records in clients:
        sample = tokenizer(
            [record.text for record in records[:32]], truncation=True, max_length=training.max_length
        )
        lengths.append(length := round(statistics.mean(map(len, sample.input_ids))))
        in_a_part = _TOKENS_PER_PART // length + 1 if training.gradient else training.batch_size
        at_once = min(training.batch_size, in_a_part)
        floats = 18 * config.hidden_size + 3 * config.num_attention_heads * length
        activations.append(4 * floats * config.num_hidden_layers * length * at_once)
        tokens.append(length * training.batch_size * training.steps)
    trained = sum(tensor.nbytes for tensor in trained_tensors(model).values())
    return Footprint(
        trained=trained,
        frozen=sum(tensor.nbytes for tensor in model.parameters()) - trained,
        activations=max(activations),
        encoder_weights=model.num_parameters(exclude_embeddings=True),
        record_tokens=max(lengths),
        tokens=max(tokens),
    )


def disk_needed(plan: ServerPlan, size: Footprint, rounds_done: int = 0) -> float:
    captured = sum(number > rounds_done for number in set(plan.capture_rounds))
    replies = 1 if plan.masking else plan.clients_per_round
    # A round's state is written before the one before it goes.
    states = 0 if plan.server.lr == 0 else 1 + (plan.rounds > 1) - (rounds_done > 0)
    copies = captured * (1 + replies) + states * (1 + _optimiser_copies(plan)) + bool(states)
    return copies * size.trained + (size.frozen if captured else 0)


def control_disk(plan: ServerPlan, size: Footprint, config: Config) -> float:
    """A control is each defended client's update once more, from the whole model."""
    defended = config.defenses or any(entry.defenses for entry in config.clients.values())
    copies = len(set(plan.capture_rounds)) * (1 + plan.clients_per_round)
    return copies * size.model if defended and config.control and config.attacks else 0


def reply_disk(plan: ServerPlan, size: Footprint, config: Config) -> float:
    """A client with a privacy account keeps its last reply until training ends."""
    stacks = (client_stack(config, name) for name in config.clients)
    return len(plan.clients) * size.trained if any(map(reports_epsilon, stacks)) else 0


def attack_memory(size: Footprint, config: Config) -> float:
    """The memory of one worker under `confirm`, which takes most. Training has ended by then."""
    attacked = size.model if config.control and size.frozen else size.trained
    return _LIBRARIES + 3 * size.model + 12 * attacked if config.attacks else 0


def memory_needed(plan: ServerPlan, size: Footprint, config: Config, asked: BackendConfig) -> float:
    """On this machine. The factors are fitted to the runs in docs/performance.md."""
    clients, update = plan.clients_per_round, size.trained
    # Flower holds several stages of a masked update. The sum of more than three takes 64 bits an entry.
    wire, masking = (update * (1 + (clients > 3)), 4 * update) if plan.masking else (update, 0)
    server = 2 * _LIBRARIES + (2 + _optimiser_copies(plan)) * update + clients * wire + masking
    client = _LIBRARIES + size.model + size.activations + 3 * update + masking
    if config.runtime == "processes":
        return server + clients * (client - 2 * update) + (len(plan.clients) + 1) * _FLOWER_DAEMONS
    if config.ray.address:
        return server
    backend = backend_for(config, asked, clients, update, size.unsent)
    actors = backend["init_args"]["num_cpus"] // backend["client_resources"]["num_cpus"]
    return server + _RAY + actors * (client + 3 * wire)


def check_fit(
    plan: ServerPlan, size: Footprint, config: Config, asked: BackendConfig, out: Path, rounds_done: int = 0
) -> str:
    """Refuses a run that cannot fit, and otherwise returns a line on what it needs."""
    disk = disk_needed(plan, size, rounds_done) + max(
        control_disk(plan, size, config), reply_disk(plan, size, config)
    )
    memory = memory_needed(plan, size, config, asked)
    place = next(folder for folder in (out.absolute(), *out.absolute().parents) if folder.exists())
    fewer = "server.clients_per_round, or train fewer tensors with the defense lora"
    if disk > (free := shutil.disk_usage(place).free):
        raise InputError(
            f"The run needs about {amount(disk)} of disk, and {place} has {amount(free)} free. Choose another"
            f" --out, or lower capture.rounds or {fewer}."
        )
    if memory > (limit := memory_limit()):
        raise InputError(
            f"The run needs about {amount(memory)} of memory, and this machine has {amount(limit)}. Lower "
            f"batch_size, max_length or {fewer}."
        )
    # An attack that may never run is no reason to refuse the training.
    attacks, available = attack_memory(size, config), free_memory()
    then = f" to train, then up to {amount(attacks)} to attack" if attacks else ""
    tight = f". Only {amount(available)} is free now" if max(memory, attacks) > available else ""
    return f"The run needs about {amount(disk)} of disk, and {amount(memory)} of memory{then}{tight}."


def amount(size: float) -> str:
    return f"{size / _GB:,.1f} GB" if size >= _GB else f"{size / 1e6:.0f} MB"


def _optimiser_copies(plan: ServerPlan) -> int:
    return _OPTIMISER_COPIES.get(plan.server.strategy, 0 if plan.server.optimizer == "sgd" else 2)
