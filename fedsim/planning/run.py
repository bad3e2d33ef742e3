"""The plan of a whole run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from fedsim.attack.base import NotApplicable
from fedsim.attack.loading import PlannedAttack, load_attack
from fedsim.base.errors import InputError
from fedsim.base.seeds import derive_seed, private_seed
from fedsim.config.schema import CaptureSettings, Config, PluginEntry, ServerSettings
from fedsim.data.clients import ClientData, Federation, load_clients
from fedsim.data.people import count_people
from fedsim.data.source import DataSource
from fedsim.data.windows import as_windows, check_lengths
from fedsim.defense.agreed import AgreedModel
from fedsim.defense.base import Client, Masking
from fedsim.defense.stacking import (
    Listed,
    cautions,
    client_stack,
    load_stack,
    marking_fault,
    reports_epsilon,
    try_configuring,
)
from fedsim.models import Model, Tokenizer, trained_tensors
from fedsim.models.building import check_tokenizer
from fedsim.models.families import family_of
from fedsim.planning.adapter import check_adapter
from fedsim.planning.canaries import CanaryPlan, plan_canaries
from fedsim.planning.launch import Launch, check_runtime
from fedsim.planning.ledger import claim_seed, memory_file
from fedsim.planning.model import build_checked, fixed_labels, head_warnings, plan_model, read_checkpoint
from fedsim.planning.needs import Footprint, measure_footprint
from fedsim.planning.resources import backend_for
from fedsim.planning.trial import try_step
from fedsim.store.folder import RunFolder
from fedsim.store.plans import ClientPlan, ServerPlan
from fedsim.training.settings import Training, training_of

# Several times what BERT-base needs for 512 tokens on one core.
_PATIENCE_SECONDS, _SECONDS_PER_TRAINED_RECORD, _SECONDS_PER_SCORED_RECORD = 600, 20, 3


@dataclass(frozen=True)
class PlannedClient:
    data: ClientData
    training: Training
    stack: list[Listed]
    # The settings once its defenses have changed them.
    defended: Training
    canaries: CanaryPlan


@dataclass(frozen=True)
class RunPlan:
    config: Config
    server: ServerPlan
    clients: list[PlannedClient]
    attacks: list[PlannedAttack]
    footprint: Footprint
    warnings: list[str]

    def save(self, folder: RunFolder) -> None:
        for index, client in enumerate(self.clients):
            self._client_plan(folder, client).save(folder.client_plan(index))
        self.footprint.save(folder.footprint)
        self.server.save(folder.server_plan)

    def with_run_id(self, run_id: str | None) -> "RunPlan":
        model = self.server.model.model_copy(update={"run_id": run_id})
        return replace(self, server=self.server.model_copy(update={"model": model}))

    def _client_plan(self, folder: RunFolder, client: PlannedClient) -> ClientPlan:
        config, name = self.config, client.data.name
        memory = memory_file(config, folder, name)
        return ClientPlan(
            name=name,
            model=self.server.model,
            training=client.training,
            defenses=tuple(listed.entry for listed in client.stack),
            rounds=config.rounds,
            truth_rounds=_truth_rounds(self.server),
            device=config.device,
            private_seed=claim_seed(config, memory),
            fixed_seed=config.private_seed != "random",
            memory_file=memory,
            examples=reply_weight(config, client),
            gradient_canaries=client.canaries.number,
            records={
                part: [record.to_json() for record in records]
                for part, records in {**client.data.splits._asdict(), "spare": client.data.spare}.items()
            },
        )


def _truth_rounds(server: ServerPlan) -> tuple[int, ...]:
    """A client cannot tell whether it was dropped, so then any round may turn out to be its first."""
    if server.capture_only == "first" and server.server.min_clients:
        return tuple(range(1, server.rounds + 1))
    return server.capture_rounds


def reply_weight(config: Config, client: PlannedClient) -> int | None:
    """Weights count by the records behind them, as in FedAvg, and gradients by their batch size."""
    if config.server.central_dp:
        # Central DP's noise is sized for a mean in which all clients weigh the same.
        return 1
    if config.upload != "weights":
        return None
    # A count of records would give away how many one person has.
    train = client.data.splits.train
    return count_people(train) if client.defended.by_person else len(train)


def read_clients(
    config: Config, entries: Mapping[str, DataSource], labels: Sequence[str] | None
) -> Federation:
    return load_clients(
        entries,
        task=config.task,
        language=config.language,
        split=config.split,
        seed=config.seed,
        labels=labels,
        label_map=config.label_map,
    )


def plan_attacks(config: Config) -> list[PlannedAttack]:
    attacks = [load_attack(entry) for entry in config.attacks]
    return [
        PlannedAttack(entry, attack, attack.prepare(config.language))
        for entry, attack in zip(config.attacks, attacks, strict=True)
    ]


def plan_run(config: Config, launch: Launch, here: Sequence[str] | None = None) -> RunPlan:
    """The quick checks come first, so that a typo does not wait for a download.

    Across hosts, `here` names the entries of `clients` whose data lies on this one.
    """
    check_runtime(config, launch)
    tampering = tuple(entry for entry in config.attacks if load_attack(entry).tampers())
    entries = config.clients if here is None else {name: config.clients[name] for name in here}
    stacks = {name: client_stack(config, name) for name in entries}
    checkpoint = read_checkpoint(config.model)
    labels = fixed_labels(config, checkpoint)
    if here is not None and labels is None:
        raise InputError(
            "No host sees all the data, so all must agree on the labels. List them under `labels`."
        )
    if here is not None and config.baseline:
        raise InputError("Nodes on other hosts never train undefended, so there can be no `baseline`.")
    data = Federation([], list(labels or ()), [])
    if entries:
        data = read_clients(config, entries, labels)
    names = tuple(client.name for client in data.clients) if here is None else tuple(config.clients)
    if launch.supernodes not in (None, len(names)):
        raise InputError(
            f"--num-supernodes is {launch.supernodes}, but the config has {len(names)} clients, each "
            "of which is one node. Leave the flag out, or change `clients` (see `partition`)."
        )
    agreed = plan_model(config, checkpoint, tuple(data.labels))
    if any(client.has_pairs for client in data.clients):
        agreed = agreed.model_copy(update={"pairs": True})
    clients = [plan_client(config, agreed, client, stacks[client.entry]) for client in data.clients]
    tokenizer, model = agreed.tokenizer(), build_checked(agreed, config.max_length)
    check_tokenizer(tokenizer, model.config)
    warnings = [
        *data.warnings,
        *check_adapter(agreed, model),
        *head_warnings(config, checkpoint),
        *_unused_settings(config),
    ]
    warnings += dict.fromkeys(caution for stack in stacks.values() for caution in cautions(stack, config))
    longest = family_of(model.config).longest_input(model)
    for client in clients:
        name, train = client.data.name, client.data.splits.train
        warnings += check_lengths(name, train, tokenizer, config.max_length, config.long_text, longest)
        if fault := marking_fault(client.stack, train):
            warnings.append(f"{name}: {fault}")
        if client.canaries.fault:
            warnings.append(f"{name}: it gets no gradient canaries, because {client.canaries.fault}")
        if client.defended.by_person and (people := count_people(train)) < min(config.batch_size, len(train)):
            warnings.append(f"{name}: it trains on only {people} people, so that is its batch size.")
        elif len(train) < config.batch_size:
            warnings.append(f"{name}: it has only {len(train)} training records, so that is its batch size.")
    server = _plan_server(config, agreed, names, clients).model_copy(update={"tampering": tampering})
    _try_tampering(tampering, model)
    _try_gradients(clients, agreed, model, tokenizer)
    footprint = measure_footprint(
        model,
        tokenizer,
        [(each.defended, each.data.splits.train) for each in clients],
        accounts=sum(reports_epsilon(each.stack) for each in clients),
    )
    backend_for(config, launch.backend, server.clients_per_round, footprint.trained, footprint.unsent)
    return RunPlan(config, server, clients, plan_attacks(config), footprint, warnings)


def _try_tampering(entries: Sequence[PluginEntry], model: Model) -> None:
    if len(entries) > 1:
        raise InputError(
            f"'{entries[0].name}' and '{entries[1].name}' both change the model. Give each its own run."
        )
    for entry in entries:
        try:
            load_attack(entry).tamper(
                {name: tensor.detach().clone() for name, tensor in trained_tensors(model).items()}, 1
            )
        except NotApplicable as error:
            raise InputError(f"The attack '{entry.name}' cannot run, because {error}") from error


def _try_gradients(
    clients: list[PlannedClient], agreed: AgreedModel, model: Model, tokenizer: Tokenizer
) -> None:
    computing = {
        repr([listed.entry for listed in each.stack]): each for each in clients if each.defended.gradient
    }
    for client in computing.values():
        try_step(model, tokenizer, agreed, client.stack, client.defended)


def plan_client(config: Config, model: AgreedModel, data: ClientData, stack: list[Listed]) -> PlannedClient:
    if config.long_text == "windows":
        # After the split, so that no record is in two parts.
        tokenizer = model.tokenizer()
        data = data.changed(lambda records: as_windows(records, tokenizer, config.max_length))
    records = len(data.splits.train)
    training = plan_training(config, records)
    client = Client(data.name, records, rounds=config.rounds, model=model).holding(data.splits.train)
    defended = try_configuring(stack, training, client)
    return PlannedClient(data, training, stack, defended, plan_canaries(config, stack, training, client))


def plan_training(config: Config, records: int | None = None) -> Training:
    local = config.training
    return training_of(
        local,
        config.batch_size,
        local.steps,
        local.epochs,
        records,
        upload=config.upload,
        max_length=config.max_length,
        dropout=None if config.dropout else 0.0,
    )


def _plan_server(
    config: Config, model: AgreedModel, names: tuple[str, ...], clients: list[PlannedClient]
) -> ServerPlan:
    at_once, every = config.server.clients_per_round or len(names), config.evaluate_every or config.rounds
    if at_once > len(names):
        raise InputError(f"server.clients_per_round is {at_once}, but there are only {len(names)} clients.")
    if (fewest := config.server.min_clients or at_once) > at_once:
        raise InputError(f"server.min_clients is {fewest}, but a round asks only {at_once} clients.")
    held_out = [len(client.data.splits.dev) + len(client.data.splits.test) for client in clients]
    trainings = [client.defended for client in clients] or [plan_training(config)]
    heaviest = plan_training(config).replace(
        **{key: max(getattr(each, key) for each in trainings) for key in ("steps", "batch_size", "lr")}
    )
    masking = next(
        (listed.mod for listed in load_stack(config.defenses) if isinstance(listed.mod, Masking)), None
    )
    if masking and fewest < 2:
        raise InputError(
            "Secure aggregation needs two clients or more in a round, or the sum is one's update."
            + (" Raise server.min_clients." if at_once > 1 else "")
        )
    # Processes share the cores, so the first reply may take as long as all of them.
    work = at_once * heaviest.steps * heaviest.batch_size * _SECONDS_PER_TRAINED_RECORD
    evaluates = any(held_out) if clients else any(config.split[1:])
    plan = ServerPlan(
        model=model,
        server=config.server,
        clients=names,
        rounds=config.rounds,
        max_length=config.max_length,
        capture_rounds=(),
        evaluate_rounds=(*range(every, config.rounds, every), config.rounds) if evaluates else (),
        timeout=config.server.timeout
        or _PATIENCE_SECONDS + max(work, sum(held_out) * _SECONDS_PER_SCORED_RECORD),
        masking=masking.settings(heaviest) if masking else None,
        noise_seed=derive_seed(private_seed(config.private_seed), "server")
        if config.server.central_dp and config.private_seed != "random"
        else None,
    )
    return _with_captures(plan, config.capture)


def _with_captures(plan: ServerPlan, capture: CaptureSettings) -> ServerPlan:
    if capture.rounds == "first" or capture.rounds == "last":
        rounds = tuple(sorted(set(plan.round_of_each(capture.rounds).values())))
        return plan.model_copy(update={"capture_rounds": rounds, "capture_only": capture.rounds})
    rounds = tuple(range(1, plan.rounds + 1)) if capture.rounds == "all" else capture.rounds
    return plan.model_copy(update={"capture_rounds": rounds})


def _unused_settings(config: Config) -> list[str]:
    server, defaults = config.server, ServerSettings()
    unused = {
        "optimizer": server.strategy != "fedsgd" and server.optimizer != defaults.optimizer,
        "lr": server.strategy in ("fedavg", "fedprox") and bool(server.lr),
        "proximal_mu": server.strategy != "fedprox" and server.proximal_mu != defaults.proximal_mu,
    }
    return [f"server.{key} has no effect under {server.strategy}." for key, idle in unused.items() if idle]
