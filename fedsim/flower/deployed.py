"""The client round in any ClientApp. The server chooses the weights and the round's number, and no more."""

import contextlib
import hashlib
import secrets
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

from flwr.app import ConfigRecord, Context, Error, Message, MessageType, MetricRecord, RecordDict
from pydantic import ConfigDict, Field

from fedsim.base.errors import InputError, Refusal
from fedsim.base.files import read_json, write_json
from fedsim.base.options import Options
from fedsim.base.seeds import Secret, derive_seed
from fedsim.base.tensors import Tensors
from fedsim.client.budget import Limit, holding_to_config, paying
from fedsim.client.failures import append_to_log
from fedsim.client.participant import Participant
from fedsim.client.replay import answer_once
from fedsim.client.round import Reply
from fedsim.config.schema import PluginEntry
from fedsim.config.validation import validate
from fedsim.data.notes import without_examples
from fedsim.data.records import Record
from fedsim.data.windows import check_lengths
from fedsim.defense.base import Client, Masking
from fedsim.defense.faults import update_fault
from fedsim.defense.proof import account_fault
from fedsim.defense.stacking import client_stack, marking_fault, reports_epsilon
from fedsim.flower import private
from fedsim.flower.arrays import only_arrays, to_record, views
from fedsim.flower.header import Header
from fedsim.flower.masking import answer_masked
from fedsim.flower.mods import Exchange
from fedsim.flower.node import ROLL_CALL
from fedsim.models.hub import hub_access
from fedsim.planning.deployment import ConfigOrFile, Deployment
from fedsim.planning.hosts import require_same_model
from fedsim.planning.run import plan_client, plan_training, reply_weight
from fedsim.store.folder import RunFolder
from fedsim.store.plans import ClientPlan, ModelPlan

_RUN = "fedsim-run"
_WITHHELD = "it could not answer. The reason stays on the node, in logs/clients.log under its ledger."


class NodeConfig(Options):
    """fedsim's keys of a SuperNode's --node-config, which no server can set."""

    model_config = ConfigDict(extra="ignore", coerce_numbers_to_str=True)
    client: str = Field(min_length=1)
    ledger: Path
    data: str | None = None
    config: Path | None = None
    max_epsilon: float | None = Field(None, gt=0)
    max_delta: float = Field(1e-5, gt=0, lt=1)


def client_round(
    message: Message,
    context: Context,
    config: ConfigOrFile,
    *,
    client: str | None = None,
    data: str | Path | Sequence[Record] | None = None,
    ledger: str | Path | None = None,
) -> Message:
    """Train one round under the config's defenses, and return the reply, or an error that holds nothing
    private. The node config's keys of the same names [override the arguments](deploy.md#the-node-config).

    Args:
        message, context: As a `ClientApp` gets them. The message holds the tensors that train, and
            `server-round` under `config`, as Flower's strategies send them.
        config: A YAML file's path, or a mapping. It must settle the labels.
        client: This node's name, and its entry if the config has `clients`.
        data: A file, which is split as in a run, or `Record`s, which all train.
        ledger: The absolute path of a folder for its privacy account and its defenses' state.
    """
    given = {"client": client, "ledger": ledger}
    own = {key.replace("-", "_"): value for key, value in context.node_config.items()}
    try:
        settings = _node_config({**{key: value for key, value in given.items() if value}, **own})
    except Refusal as refusal:
        return _error(message, str(refusal))
    try:
        node = _Node(settings, Deployment.load(settings.config or config, settings.client), data, context)
        with hub_access(node.config.offline):
            return node.answer(message)
    except Refusal as refusal:
        return _error(message, str(refusal))
    except (Exception, SystemExit) as error:
        with contextlib.suppress(OSError):
            append_to_log(RunFolder(settings.ledger).client_log, settings.client, error)
        return _error(message, _WITHHELD)


def _node_config(keys: dict[str, object]) -> NodeConfig:
    if not {"client", "ledger"} <= keys.keys():
        raise Refusal("""its SuperNode needs --node-config 'client="NAME" data="FILE" ledger="FOLDER"'.""")
    try:
        settings = validate(NodeConfig, keys, "its node config is at fault")
    except InputError as error:
        raise Refusal(str(error)) from error
    if not settings.ledger.is_absolute():
        raise Refusal(
            "its ledger must be an absolute path, or another working folder would reset its budget."
        )
    return settings


def _error(message: Message, reason: str) -> Message:
    return Message(Error(private.ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason), reply_to=message)


@contextlib.contextmanager
def _reasons_withheld() -> Iterator[None]:
    """For work on the records. A defense's refusal may state their number, or an epsilon that gives it."""
    try:
        yield
    except Refusal as refusal:
        raise RuntimeError(refusal) from refusal


class _Node:
    def __init__(
        self,
        settings: NodeConfig,
        deployment: Deployment,
        data: str | Path | Sequence[Record] | None,
        context: Context,
    ) -> None:
        self.name, self.ledger, self.context = settings.client, settings.ledger, context
        self.settings, self.deployment, self.config = settings, deployment, deployment.config
        if self.name not in self.config.clients:
            raise Refusal(f"the config has no client '{self.name}'.")
        if (records := settings.data or data) is None:
            raise Refusal("""its --node-config needs data="FILE".""")
        self.data, self.memory_file = records, self.ledger / f"{self.name}.json"
        self.stack = client_stack(self.config, self.name)
        self.keeps_account = reports_epsilon(self.stack)
        self.limit = Limit(settings.max_epsilon, settings.max_delta) if settings.max_epsilon else None
        if self.limit and (not self.keeps_account or account_fault(self.stack)):
            raise Refusal("it has a max-epsilon, and the config's defenses prove no epsilon.")

    def answer(self, message: Message) -> Message:
        kind = message.metadata.message_type.partition(".")[0]
        if kind == MessageType.QUERY and ROLL_CALL in message.content.config_records:
            return self._answer_roll_call(message)
        if kind != MessageType.TRAIN:
            raise Refusal("it only trains, and answers no evaluation or query.")
        if any(isinstance(listed.mod, Masking) for listed in self.stack):
            return answer_masked(message, self.context, self._train)
        return self._train(message, self.context)

    def _answer_roll_call(self, message: Message) -> Message:
        """The records are read now, so that a fault in one node's file costs the others no budget."""
        offered = ModelPlan.model_validate_json(str(message.content.config_records[ROLL_CALL]["model"]))
        # A resumed training is a new run to Flower, but keeps this id.
        self.context.state[_RUN] = ConfigRecord({"id": offered.run_id or ""})
        plan = self._participant.plan
        require_same_model(plan.model, offered, "its config")
        answer = ConfigRecord({"client": self.name, "examples": plan.examples or 0})
        return Message(RecordDict({ROLL_CALL: answer}), reply_to=message)

    def _train(self, message: Message, context: Context) -> Message:
        round_number = message.content.config_records.get("config", ConfigRecord()).get("server-round")
        if type(round_number) is not int or not 1 <= round_number <= self.config.rounds:
            raise Refusal(f"it trains only for a server-round from 1 to {self.config.rounds}.")
        participant, server = self._participant, self.config.server
        arrays, client = only_arrays(message)[1], participant.in_round(round_number)
        weights: Tensors = {name: tensor.float() for name, tensor in views(arrays).items()}
        if fault := update_fault(participant.shapes(), weights):
            raise Refusal(f"the server did not send the agreed model: {fault}")
        request = hashlib.sha256(f"{self.deployment.digest} {round_number}".encode())
        for name in sorted(arrays):
            request.update(arrays[name].data)
        # Plain mods read their settings from the message, so they get the node's own.
        asked = ConfigRecord({"server-round": round_number})
        if server.central_dp:
            asked[private.KEY_CLIPPING_NORM] = server.central_dp.clipping_norm
        message.content = RecordDict({"arrays": arrays, "config": asked})
        adapt = Exchange(message, context).adapt
        proximal_mu = server.proximal_mu if server.strategy == "fedprox" else 0.0

        def answer(draw: int) -> Reply:
            if self.keeps_account:
                # Even with a ledger from a backup, other weights then never get the same noise.
                draw = derive_seed(Secret(draw), request.hexdigest())
            budget = paying(client, self.limit) if self.keeps_account else contextlib.nullcontext()
            with budget, _reasons_withheld():
                return participant.answer(weights, self.stack, round_number, proximal_mu, draw, adapt)

        kept = RunFolder(self.ledger).kept_replies / f"{self.name}.safetensors"
        with holding_to_config(client, self.deployment.digest, is_own=bool(self.settings.config)):
            answered = answer_once(client, [request.digest()], kept, answer)
        return self._as_message(answered, message)

    def _as_message(self, answered: Reply, message: Message) -> Message:
        """The header has the config's settings. The round's own steps and noise follow from the count."""
        arrays = to_record(answered.tensors)
        metrics = MetricRecord({"num-examples": self._participant.plan.examples or answered.examples})
        reply = Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)
        Header(
            client=self.name,
            training=plan_training(self.config),
            defenses=tuple(PluginEntry(name=listed.name) for listed in self.stack),
            bytes_sent=sum(len(array.data) for array in arrays.values()),
        ).attach(reply)
        return reply

    @cached_property
    def _participant(self) -> Participant:
        config, state = self.config, self.context.state.config_records.get(_RUN, ConfigRecord())
        run = str(state.get("id") or f"{self.context.run_id % (1 << 64):016x}")
        model = self.deployment.model().model_copy(update={"run_id": run})
        with _reasons_withheld():
            data, warnings = self.deployment.read(self.name, self.data, model.labels)
            model = model.model_copy(update={"pairs": data.has_pairs})
            planned = plan_client(config, model, data, self.stack)
            train = planned.data.splits.train
            warnings += check_lengths(
                self.name, train, model.tokenizer(), config.max_length, config.long_text
            )
            if fault := marking_fault(self.stack, data.splits.train):
                raise InputError(f"Client '{self.name}' cannot train, because {fault}")
        folder = RunFolder(self.ledger / "runs" / run)
        if not (seed_file := folder.node_seed(self.name)).exists():
            for warning in warnings:
                print(f"fedsim: {without_examples(warning)}", flush=True)
        hides_count = self.deployment.is_private and not config.server.central_dp
        plan = ClientPlan(
            name=self.name,
            model=model,
            training=planned.training,
            defenses=tuple(listed.entry for listed in self.stack),
            rounds=config.rounds,
            truth_rounds=(),
            records_participation=False,
            device=config.device,
            private_seed=self._seed(seed_file),
            memory_file=self.memory_file,
            examples=self.deployment.weights[self.name] if hides_count else reply_weight(config, planned),
            records={"train": [record.to_json() for record in train]},
        )
        return Participant(plan, folder)

    def _seed(self, file: Path) -> int:
        with Client(self.name, 0, memory_file=self.memory_file).exclusively():
            if not file.exists():
                write_json(file, {"seed": secrets.randbits(256)})
            return read_json(file)["seed"]
