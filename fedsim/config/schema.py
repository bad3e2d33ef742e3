"""Every key of a run's config. docs/config.md describes them."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from fedsim.base.options import Options
from fedsim.data.limits import MAX_CANARIES
from fedsim.data.records import Language
from fedsim.data.source import Column, DataSource
from fedsim.data.tasks import TaskName, find_task

DEFAULT_MODELS = {"en": "google-bert/bert-base-uncased", "zh": "google-bert/bert-base-chinese"}
DEFAULT_CLIENTS = {domain: f"builtin:{domain}" for domain in ("medical", "legal", "resume")}
DEFAULT_SERVER_LR = 5e-5
DEFAULT_RISK_LIMIT = 10.0
DEFAULT_ATTACK_FOR = {
    kind: {"name": name, "when": "needed"}
    for kind, name in (
        ("tokens", "token_set"),
        ("text", "untangle"),
        ("membership", "confirm"),
        ("extraction", "extract"),
    )
}
# Where the model writes, `extract` runs with `confirm`.
DEFAULT_ATTACKS = [DEFAULT_ATTACK_FOR[kind] for kind in ("tokens", "text", "membership")]


def _refuse_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"must be a number, not {str(value).lower()}.")
    return value


Count = Annotated[int, BeforeValidator(_refuse_boolean), Field(ge=1)]
Seed = Annotated[int, BeforeValidator(_refuse_boolean), Field(ge=0)]
Rate = Annotated[float, BeforeValidator(_refuse_boolean), Field(ge=0)]
RiskLimit = Annotated[float, BeforeValidator(_refuse_boolean), Field(gt=1, lt=100)]
Upload = Literal["gradients", "weights"]
OptimizerName = Literal["sgd", "adam", "adamw"]
Schedule = Literal[
    "constant",
    "constant_with_warmup",
    "linear",
    "cosine",
    "cosine_with_restarts",
    "polynomial",
    "inverse_sqrt",
]
LongText = Literal["windows", "truncate"]
Device = Literal["auto", "cpu", "cuda"]
Observers = Annotated[tuple[Literal["server", "client", "released"], ...], Field(min_length=1)]
ALL_OBSERVERS: Observers = ("server", "client", "released")


class PluginEntry(Options):
    """An attack or a defense by name. The other keys are its options, which it checks itself."""

    model_config = ConfigDict(extra="allow")
    name: str

    @model_validator(mode="before")
    @classmethod
    def _from_bare_name(cls, value: object) -> object:
        return {"name": value} if isinstance(value, str) else value

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class ClientEntry(DataSource):
    defenses: tuple[PluginEntry, ...] | None = None


class CentralDp(Options):
    """Flower's server-side partner of `fixedclipping_mod`."""

    clipping_norm: float = Field(1.0, gt=0)
    noise_multiplier: Rate = 0.0


class ServerSettings(Options):
    strategy: Literal["fedsgd", "fedavg", "fedprox", "fedadam", "fedyogi", "fedadagrad"] = "fedsgd"
    optimizer: OptimizerName = "adam"
    # None: DEFAULT_SERVER_LR for FedSGD, and Flower's own default for its adaptive strategies.
    lr: Rate | None = None
    proximal_mu: Rate = 0.01
    central_dp: CentralDp | None = None
    # None: all of them.
    clients_per_round: Count | None = None
    # The fewest whose replies a round goes on with. None: all that were asked.
    min_clients: Count | None = None
    # The longest wait for the next reply, in seconds. None: it follows the work in a round.
    timeout: float | None = Field(None, gt=0)


class RaySettings(Options):
    # None: a Ray of the run's own, on loopback.
    address: str | None = None
    # None: as many as the machine or the cluster carries.
    attack_workers: Count | None = None

    @field_validator("address")
    @classmethod
    def _host_and_port(cls, address: str | None) -> str | None:
        match = re.fullmatch(r"(?:[\w.-]+|\[[0-9a-fA-F:]+\]):([0-9]{1,5})", address or "")
        if address is not None and not (match and int(match[1]) < 65536):
            raise ValueError(
                "give the head node's HOST:PORT, and start the run on one of the cluster's nodes."
            )
        return address


class TrainerKeys(Options):
    """The optimizer and its settings. From `weight_decay` on, they are named as in `TrainingArguments`."""

    optimizer: OptimizerName = "sgd"
    lr: float = Field(1e-2, gt=0)
    # It spares biases and norms. None: torch's default, which under AdamW is 0.01 on every tensor.
    weight_decay: Rate | None = None
    # 0: no clipping.
    max_grad_norm: Rate = 0.0
    # The schedule starts anew in each round.
    lr_scheduler_type: Schedule = "constant"
    # Below 1, a share of the round's steps.
    warmup_steps: Rate = 0.0
    gradient_accumulation_steps: Count = 1
    bf16: bool = False
    adam_beta1: Rate = Field(0.9, lt=1)
    adam_beta2: Rate = Field(0.999, lt=1)
    adam_epsilon: float = Field(1e-8, gt=0)

    @model_validator(mode="after")
    def _each_has_its_effect(self) -> Self:
        if self.warmup_steps and self.lr_scheduler_type == "constant":
            raise ValueError(
                "warmup_steps needs an lr_scheduler_type, such as linear or constant_with_warmup."
            )
        if self.weight_decay and self.optimizer == "adam":
            raise ValueError("weight_decay needs the optimizer adamw or sgd.")
        return self


class TrainingSettings(TrainerKeys):
    steps: Count = 1
    epochs: Count | None = None

    @model_validator(mode="after")
    def _steps_or_epochs(self) -> Self:
        if self.epochs and self.steps != 1:
            raise ValueError("give steps or epochs, not both.")
        return self


class CaptureSettings(Options):
    # `first` and `last` are each client's own. An empty list also turns the running sums off.
    rounds: Literal["first", "last", "all"] | tuple[Count, ...] = "first"

    @field_validator("rounds", mode="wrap")
    @classmethod
    def _name_or_list(cls, value: object, check: ValidatorFunctionWrapHandler) -> object:
        try:
            return check(value)
        except ValidationError:
            raise ValueError(
                f"must be first, last, all, or a list of rounds from 1 up such as [1, 5], not {value!r}."
            ) from None


class BoundSettings(Options):
    probes: Count = 10
    # Without noise the bound is zero, so this much is assumed on an update that has none.
    assumed_noise: Rate = 1e-4


def _from_switch(value: object) -> object:
    return ({} if value else None) if isinstance(value, bool) else value


Bounds = Annotated[BoundSettings | None, BeforeValidator(_from_switch)]


class Config(Options):
    """A run's checked settings, with [every key](config.md) as an attribute."""

    model: str = Field(DEFAULT_MODELS["en"], min_length=1)
    # `keep`: a checkpoint's trained head goes on training, and its labels hold.
    head: Literal["keep", "new"] = "keep"
    offline: bool = False
    task: TaskName = "ner"
    # These two are for a causal task. None: the tokenizer's own template.
    answers_only: bool = False
    chat_template: str | None = Field(None, min_length=1)
    language: Language = "en"
    clients: dict[str, ClientEntry] = Field(DEFAULT_CLIENTS, min_length=1, validate_default=True)
    # None: the checkpoint's own, or else those of the data.
    labels: tuple[Column, ...] | None = Field(None, min_length=2)
    label_map: dict[Column, Column | None] = Field(default_factory=dict)
    split: tuple[Rate, Rate, Rate] = (8, 1, 1)
    rounds: Count = 2
    evaluate_every: Count | None = None
    batch_size: Count = 4
    max_length: int = Field(256, ge=3)
    # None: truncate, unless that drops much of the text.
    long_text: LongText | None = None
    dropout: bool = True
    upload: Upload = "gradients"
    server: ServerSettings = ServerSettings()
    training: TrainingSettings = TrainingSettings()
    seed: Seed = 0
    # Whoever knows it can draw the noise again and subtract it, so a number is for experiments only.
    private_seed: int | Literal["random"] = "random"
    privacy_ledger: str | None = None
    # For each client that reports an epsilon. True: as many as its sampling rate calls for.
    gradient_canaries: bool | int = True
    device: Device = "auto"
    runtime: Literal["simulation", "processes"] = "simulation"
    ray: RaySettings = RaySettings()
    defenses: tuple[PluginEntry, ...] = ()
    capture: CaptureSettings = CaptureSettings()
    attacks: tuple[PluginEntry, ...] = Field(DEFAULT_ATTACKS, validate_default=True)
    observers: Observers = ALL_OBSERVERS
    control: bool = True
    # Of 100 people, the most that may be confirmed at 1% false alarms.
    risk_limit: RiskLimit = DEFAULT_RISK_LIMIT
    # Whether to train once more without the defenses, to see what they cost.
    baseline: bool = False
    bounds: Bounds = None

    @model_validator(mode="before")
    @classmethod
    def _defaults_that_follow_other_keys(cls, values: object) -> object:
        if not isinstance(values, dict):
            return values
        values = {"model": DEFAULT_MODELS["zh" if values.get("language") == "zh" else "en"], **values}
        server = values.get("server", {})
        if isinstance(server, dict):
            strategy = server.get("strategy", "fedavg" if values.get("upload") == "weights" else "fedsgd")
            values["server"] = {**server, "strategy": strategy}
            values.setdefault("upload", "gradients" if strategy == "fedsgd" else "weights")
        return values

    @field_validator("private_seed", mode="before")
    @classmethod
    def _number_or_random(cls, value: object) -> object:
        if value != "random" and not (type(value) is int and value >= 0):
            raise ValueError(f"must be a whole number from 0 up, or 'random', not {value!r}.")
        return value

    @field_validator("gradient_canaries", mode="before")
    @classmethod
    def _switch_or_count(cls, value: object) -> object:
        if not (type(value) is bool or (type(value) is int and (value == 0 or 100 <= value <= MAX_CANARIES))):
            raise ValueError(f"must be true, false, or a number from 100 to {MAX_CANARIES}, not {value!r}.")
        return value

    @field_validator("labels")
    @classmethod
    def _are_distinct(cls, labels: tuple[str, ...] | None) -> tuple[str, ...] | None:
        if labels and len(set(labels)) < len(labels):
            raise ValueError("it names a label twice.")
        return labels

    @field_validator("clients")
    @classmethod
    def _names_fit_in_file_names(cls, clients: dict[str, ClientEntry]) -> dict[str, ClientEntry]:
        for name in clients:
            if not name.strip(". ") or len(name.encode()) > 120 or re.search(r"[/\\\x00-\x1f]", name):
                raise ValueError(
                    f"the name {name!r} cannot be part of a file name. Use a short one without slashes."
                )
        if len({name.casefold() for name in clients}) < len(clients):
            raise ValueError("two names differ only in case, and would share files on some systems.")
        return clients

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        faults = []
        needed = "gradients" if self.server.strategy == "fedsgd" else "weights"
        if self.upload != needed:
            faults.append(
                f"server.strategy '{self.server.strategy}' needs `upload: {needed}`. Change one of the two."
            )
        if self.upload == "gradients" and (self.training.steps != 1 or self.training.epochs):
            faults.append(
                "training.steps and training.epochs need `upload: weights`. "
                "With gradients, use the defense local_steps."
            )
        of_steps = {"weight_decay", "lr_scheduler_type"}
        if self.upload == "gradients":
            faults += [
                f"training.{key} needs `upload: weights`. With gradients, the server takes the step."
                for key, value in self.training.model_dump(include=of_steps, exclude_defaults=True).items()
                if value
            ]
        if self.server.central_dp and self.upload != "weights":
            faults.append("server.central_dp needs `upload: weights`.")
        if self.offline and (hub := [name for name, entry in self.clients.items() if entry.is_on_hub]):
            faults.append(f"clients.{hub[0]} is on the hub, but offline is true. Save it to a folder first.")
        if not find_task(self.task).is_causal:
            given = (key for key in ("answers_only", "chat_template") if getattr(self, key))
            faults += [f"{key} needs `task: causal_lm`." for key in given]
        if not self.split[0]:
            faults.append("split leaves nothing to train on. Its first number must be above 0.")
        listed = () if isinstance(self.capture.rounds, str) else self.capture.rounds
        if late := [number for number in listed if number > self.rounds]:
            faults.append(
                f"capture.rounds names round {late[0]}, but rounds is {self.rounds}. "
                "Raise rounds or capture an earlier one."
            )
        if self.attacks and not self.capture.rounds:
            faults.append("capture.rounds is empty, so attacks have nothing to work on. Set `attacks: []`.")
        if faults:
            raise ValueError("\n".join(faults))
        return self
