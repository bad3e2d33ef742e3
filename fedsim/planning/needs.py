"""What a run takes of disk and memory, estimated before it starts."""

import shutil
import statistics
from collections.abc import Sequence
from pathlib import Path

from pydantic import ConfigDict

from fedsim.base.errors import InputError
from fedsim.base.limits import free_memory, memory_limit
from fedsim.config.schema import Config
from fedsim.data.records import Record
from fedsim.models import Model, Tokenizer, trained_tensors
from fedsim.models.building import task_of
from fedsim.planning.resources import BackendConfig, backend_for
from fedsim.store.plans import ServerPlan, Stored
from fedsim.store.sums import MOST_STRETCHES
from fedsim.training.settings import Training

_GB = 1e9
# A defense that computes the gradient itself takes a batch in parts.
_TOKENS_PER_PART = 1024
_LIBRARIES, _RAY, _FLOWER_DAEMONS = 0.6 * _GB, 0.4 * _GB, 0.2 * _GB
_OPTIMISER_COPIES = {"fedavg": 0, "fedprox": 0, "fedadam": 3, "fedyogi": 3, "fedadagrad": 3}


class Footprint(Stored):
    # Formats 2 and 3 also stored counts for an estimate of the time.
    model_config = ConfigDict(extra="ignore")

    # In bytes.
    trained: int
    frozen: int
    # The activations of the largest client's typical batch.
    activations: int
    # How many clients on this host have a privacy account. Each keeps its last reply until training ends.
    accounts: int = 0

    @property
    def model(self) -> int:
        return self.trained + self.frozen

    @property
    def unsent(self) -> int:
        return self.frozen + self.activations


def measure_footprint(
    model: Model, tokenizer: Tokenizer, clients: Sequence[tuple[Training, Sequence[Record]]], accounts: int
) -> Footprint:
    config, activations = model.config, [0]
    for training, records in clients:
        sample = tokenizer(
            [record.text for record in records[:32]], truncation=True, max_length=training.max_length
        )
        length = round(statistics.mean(map(len, sample.input_ids)))
        in_a_part = _TOKENS_PER_PART // length + 1 if training.gradient else training.batch_size
        at_once = min(training.micro_batch_size or training.batch_size, in_a_part)
        floats = 18 * config.hidden_size + 3 * config.num_attention_heads * length
        # A language model's logits, their logarithms, and the gradients of both.
        logits = 4 * config.vocab_size if task_of(model).is_self_supervised else 0
        activations.append(4 * (floats * config.num_hidden_layers + logits) * length * at_once)
    trained = sum(tensor.nbytes for tensor in trained_tensors(model).values())
    return Footprint(
        trained=trained,
        frozen=sum(tensor.nbytes for tensor in model.parameters()) - trained,
        activations=max(activations),
        accounts=accounts,
    )


def disk_needed(plan: ServerPlan, size: Footprint, rounds_done: int = 0) -> float:
    captured = sum(number > rounds_done for number in set(plan.capture_rounds))
    replies = plan.captures * captured / max(1, len(plan.capture_rounds))
    learns = plan.server.lr != 0
    # A round's state is written before the one before it goes. The last has no optimiser, and none has
    # the weights where the sums keep them.
    state = _optimiser_copies(plan) + (not plan.capture_rounds)
    states = learns * max(0, min(2, plan.rounds - 1) - (rounds_done > 0))
    # The trained model is written once the other states are gone.
    at_the_end = learns * (1 + (not plan.capture_rounds))
    copies = (
        captured
        + replies
        + (0 if rounds_done else _sum_copies(plan))
        + max(states * state + learns * (not plan.capture_rounds), at_the_end)
    )
    return copies * size.trained + (bool(captured) + learns) * size.frozen


def _sum_copies(plan: ServerPlan) -> int:
    """Each stretch has its means and its last weights, and the one that grows is written anew first."""
    if not plan.capture_rounds:
        return 0
    means = 1 if plan.masking else len(plan.clients)
    return min(plan.rounds - 1, MOST_STRETCHES + 1) * (means + 1) + 1


def control_disk(plan: ServerPlan, size: Footprint, config: Config) -> float:
    """A control is each defended client's update once more, from the whole model."""
    defended = config.defenses or any(entry.defenses for entry in config.clients.values())
    copies = len(plan.capture_rounds) + plan.captures * (plan.clients_per_round if plan.masking else 1)
    return copies * size.model if defended and config.control and config.attacks else 0


def attack_memory(size: Footprint, config: Config) -> float:
    """The memory of one worker under `confirm`, which takes most. Training has ended by then."""
    attacked = size.model if config.control and size.frozen else size.trained
    return _LIBRARIES + 3 * size.model + 12 * attacked if config.attacks else 0


def memory_needed(plan: ServerPlan, size: Footprint, config: Config, asked: BackendConfig) -> float:
    """On this machine. The factors are fitted to the runs in docs/performance.md."""
    clients, update = plan.clients_per_round, size.trained
    # Flower holds several stages of a masked update. The sum of more than three takes 64 bits an entry.
    wire, masking = (update * (1 + (clients > 3)), 4 * update) if plan.masking else (update, 0)
    replies, moments = clients * wire, _optimiser_copies(plan) * update
    # FedSGD reads its moments into the memory of the replies.
    held = max(replies, moments) if plan.server.strategy == "fedsgd" else replies + moments
    server = 2 * _LIBRARIES + 2 * update + held + masking
    client = _LIBRARIES + size.model + size.activations + 2 * update + masking
    if config.runtime == "processes":
        return server + clients * (client - update) + (len(plan.clients) + 1) * _FLOWER_DAEMONS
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
        control_disk(plan, size, config), size.accounts * size.trained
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
