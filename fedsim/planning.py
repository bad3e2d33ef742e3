"""Everything that can be checked before Ray starts, and the plans that come of it."""

import importlib
import math
import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedsim.attack.base import Attack
from fedsim.attack.loading import load_attack, tampers
from fedsim.config.schema import Config, ServerSettings
from fedsim.data.clients import ClientData, load_clients
from fedsim.data.encoding import coverage_warnings
from fedsim.defense.base import Client
from fedsim.defense.stacking import Listed, client_stack, load_stack, try_configuring, tunings_of
from fedsim.errors import InputError, suggest
from fedsim.models import first_position, load_tokenizer, trained_tensors
from fedsim.runtime.launch import DEFAULT_APP, Launch
from fedsim.runtime.resources import Machine, share_machine
from fedsim.seeds import derive_seed
from fedsim.store.folder import RunFolder
from fedsim.store.plans import ClientPlan, ModelPlan, ServerPlan
from fedsim.tensors import choose_device
from fedsim.training.settings import Training


@dataclass(frozen=True)
class PlannedClient:
    data: ClientData
    training: Training
    stack: list[Listed]


@dataclass(frozen=True)
class PlannedAttack:
    reference: str
    attack: Attack
    caveats: list[str]


@dataclass(frozen=True)
class RunPlan:
    config: Config
    server: ServerPlan
    clients: list[PlannedClient]
    attacks: list[PlannedAttack]
    backend: dict[str, Any]
    warnings: list[str]

    def memory_file(self, folder: RunFolder, client: str) -> Path:
        ledger = self.config.privacy_ledger
        return (Path(ledger) if ledger else folder.client_memories) / f"{client}.json"

    def _private_seed(self, folder: RunFolder, client: str) -> int:
        seed = self.config.private_seed
        if seed == "random":
            return secrets.randbits(128)
        # Runs on one ledger are accounted as independent, so a later one must not repeat the noise.
        spent = Client(client, 0, memory_file=self.memory_file(folder, client)).recall("privacy")
        return derive_seed(seed, "after", spent["steps"]) if spent else seed

    def save(self, folder: RunFolder) -> None:
        config = self.config
        self.server.save(folder.server_plan)
        for index, client in enumerate(self.clients):
            ClientPlan(
                name=client.data.name,
                model=self.server.model,
                training=client.training,
                defenses=tuple(listed.entry for listed in client.stack),
                rounds=config.rounds,
                truth_rounds=config.capture.rounds,
                device=config.device,
                private_seed=self._private_seed(folder, client.data.name),
                memory_file=self.memory_file(folder, client.data.name),
                records={
                    part: [record.to_json() for record in records]
                    for part, records in client.data.splits._asdict().items()
                },
            ).save(folder.client_plan(index))


def plan_run(config: Config, launch: Launch) -> RunPlan:
    """The quick checks come first, so that a typo does not wait for a download."""
    device = choose_device(config.device)
    _check_app(launch.app)
    attacks = [load_attack(entry) for entry in config.attacks]
    stacks = {name: client_stack(config, name) for name in config.clients}
    data = load_clients(
        config.clients, task=config.task, language=config.language, split=config.split, seed=config.seed
    )
    if launch.supernodes not in (None, len(data.clients)):
        raise InputError(
            f"--num-supernodes is {launch.supernodes}, but the config has {len(data.clients)} clients, each "
            "of which is one node. Leave the flag out, or change `clients` (see `partition`)."
        )
    clients = [_plan_client(config, client, stacks[client.entry]) for client in data.clients]
    tunings = tuple(listed.entry for listed in tunings_of(load_stack(config.defenses)))
    model = ModelPlan(
        name=config.model,
        task=config.task,
        language=config.language,
        labels=tuple(data.labels),
        tunings=tunings,
        seed=config.seed,
    )
    tokenizer = load_tokenizer(config.model)
    model_bytes = _check_model(model, config.max_length)
    warnings = [*data.warnings, *_unused_settings(config)]
    for client in clients:
        name, train = client.data.name, client.data.splits.train
        warnings += coverage_warnings(name, train, tokenizer, config.max_length)
        if len(train) < config.batch_size:
            warnings.append(f"{name}: it has only {len(train)} training records, so that is its batch size.")
    held_out = any(client.splits.dev or client.splits.test for client in data.clients)
    every = config.evaluate_every or config.rounds
    server = ServerPlan(
        model=model,
        server=config.server,
        clients=tuple(client.name for client in data.clients),
        rounds=config.rounds,
        capture_rounds=config.capture.rounds,
        evaluate_rounds=(*range(every, config.rounds, every), config.rounds) if held_out else (),
        tampering=tuple(
            entry for entry, attack in zip(config.attacks, attacks, strict=True) if tampers(attack)
        ),
    )
    planned = [
        PlannedAttack(entry.name, attack, attack.prepare(config.language))
        for entry, attack in zip(config.attacks, attacks, strict=True)
    ]
    backend = share_machine(
        launch.backend, Machine.this_one(device.type == "cuda"), len(clients), model_bytes
    )
    return RunPlan(config, server, clients, planned, backend, warnings)


def _check_app(name: str) -> None:
    if name == DEFAULT_APP:
        return
    try:
        module = importlib.import_module(name)
    except (ImportError, ValueError, TypeError) as error:
        raise InputError(
            f"Cannot import the app '{name}': {error}. {suggest(name, [DEFAULT_APP])}"
        ) from error
    if not (hasattr(module, "server_app") and hasattr(module, "client_app")):
        raise InputError(f"The app '{name}' must define server_app and client_app, as {DEFAULT_APP} does.")


def _plan_client(config: Config, data: ClientData, stack: list[Listed]) -> PlannedClient:
    records, local = len(data.splits.train), config.training
    batch_size = min(config.batch_size, records)
    training = Training(
        upload=config.upload,
        batch_size=batch_size,
        max_length=config.max_length,
        steps=local.epochs * math.ceil(records / batch_size) if local.epochs else local.steps,
        sampling="epochs" if local.epochs else "shuffle",
        dropout=None if config.dropout else 0.0,
        optimizer=local.optimizer,
        lr=local.lr,
    )
    try_configuring(stack, training, Client(data.name, records, rounds=config.rounds))
    return PlannedClient(data, training, stack)


def _check_model(plan: ModelPlan, max_length: int) -> int:
    """Builds the model once, which also fetches it. Returns the bytes that travel."""
    try:
        model = plan.build()
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"Cannot set up the model '{plan.name}': {error}") from error
    if not hasattr(getattr(model.base_model, "embeddings", None), "word_embeddings"):
        raise InputError(
            f"'{plan.name}' is a {model.config.model_type} model. Use an encoder such as BERT, RoBERTa "
            "or DistilBERT."
        )
    positions = model.config.max_position_embeddings - first_position(model)
    if max_length > positions:
        raise InputError(
            f"max_length is {max_length}, but '{plan.name}' reads at most {positions} tokens. Lower it."
        )
    return sum(tensor.nbytes for tensor in trained_tensors(model).values())


def _unused_settings(config: Config) -> list[str]:
    server, defaults = config.server, ServerSettings()
    unused = {
        "optimizer": server.strategy != "fedsgd" and server.optimizer != defaults.optimizer,
        "lr": server.strategy in ("fedavg", "fedprox") and bool(server.lr),
        "proximal_mu": server.strategy != "fedprox" and server.proximal_mu != defaults.proximal_mu,
    }
    return [f"server.{key} has no effect under {server.strategy}." for key, idle in unused.items() if idle]
