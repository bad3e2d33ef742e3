"""Writing a Flower project that trains one config, and that holds nothing of its clients' data."""

import json
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

import jinja2

from fedsim.base import terminal
from fedsim.base.errors import InputError
from fedsim.base.plugins import is_shipped
from fedsim.config.loading import load_config
from fedsim.config.schema import ClientEntry, Config, PluginEntry
from fedsim.config.yaml_text import dump_yaml
from fedsim.data.corpus import read_corpus
from fedsim.data.export import text_fields
from fedsim.data.notes import listed, without_examples
from fedsim.data.partition import unique_name
from fedsim.data.source import DataSource, Sensitive
from fedsim.data.tasks import find_task
from fedsim.defense.base import Defense, overrides
from fedsim.defense.stacking import load_stack
from fedsim.models.hub import hub_access
from fedsim.planning.deployment import NO_AUDIT, TRAINING_KEYS, is_private, without_canaries
from fedsim.planning.launch import Launch
from fedsim.planning.model import fixed_labels, read_checkpoint
from fedsim.planning.origin import config_as_data
from fedsim.planning.run import RunPlan, plan_run, reply_weight

_TEMPLATES = Path(__file__).with_name("project")
_PACKAGE = "federation"
_HEADING = "# What every node trains. Its --node-config names its own data.\n"


def export_project(config: Config, out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} exists already, and is never overwritten. Choose another --out.")
    if config.server.lr == 0:
        raise InputError("Under `server.lr: 0` the model learns nothing, so there is nothing to deploy.")
    with hub_access(config.offline):
        plan = _plan(config)
        package = _Package(plan)
        settings = package.settings()
    files = {f"{_PACKAGE}/{name}": content for name, content in package.files.items()}
    files[f"{_PACKAGE}/config.yaml"] = (_HEADING + dump_yaml(settings)).encode()
    files |= _rendered(next(iter(settings["clients"])), is_private(config))
    try:
        for name, content in files.items():
            (out / name).parent.mkdir(parents=True, exist_ok=True)
            (out / name).write_bytes(content)
    except OSError as error:
        raise InputError(f"Cannot write {error.filename}: {error.strerror}. Choose another --out.") from error
    for note in [*map(without_examples, plan.warnings), *_notes(config, settings)]:
        terminal.warn(note)
    terminal.say(f"Clients: {listed(list(settings['clients']))}")
    terminal.say(
        f"Labels, which the project and the model make public: {listed([*plan.server.model.labels])}"
    )
    terminal.say(f"Wrote the Flower project {out}. Its README.md says how to train.")


def _plan(config: Config) -> RunPlan:
    """With the data where it lies on this host, or where the labels or the clients follow from it."""
    written = config_as_data(config)
    bare = load_config({**{key: written[key] for key in TRAINING_KEYS}, **NO_AUDIT, "device": "cpu"})
    entries = {name: without_canaries(entry) for name, entry in bare.clients.items()}
    bare = bare.model_copy(update={"clients": entries})
    needs_data = (
        all(each.is_builtin or each.is_on_hub or Path(each.path).exists() for each in entries.values())
        or any(each.partition for each in entries.values())
        or fixed_labels(bare, read_checkpoint(bare.model)) is None
    )
    return plan_run(bare, Launch(), None if needs_data else [])


@dataclass
class _Package:
    plan: RunPlan
    # What the defenses name, and so must travel with the app.
    files: dict[str, bytes] = field(default_factory=dict)

    def settings(self) -> dict[str, Any]:
        config = self.plan.config
        written = config_as_data(config)
        return {key: written[key] for key in TRAINING_KEYS if key != "device"} | {
            "labels": list(self.plan.server.model.labels) or None,
            "clients": self._clients(),
            "defenses": self._defenses(config.defenses),
        }

    def _clients(self) -> dict[str, Any]:
        config, planned = self.plan.config, self.plan.clients
        if not planned:
            return {name: self._entry(entry) for name, entry in config.clients.items()}
        weights = {each.data.name: reply_weight(config, each) or each.defended.batch_size for each in planned}
        clients: dict[str, Any] = {}
        taken = {name.casefold() for name in config.clients}
        for key, entry in config.clients.items():
            own = [each.data.name for each in planned if each.data.entry == key]
            for number, in_the_run in enumerate(own, 1):
                # A partition names its clients by the values of a column, which are data.
                name = unique_name(key, str(number), taken) if entry.partition else key
                clients[name] = self._entry(entry)
                if is_private(config):
                    # A ratio of one digit keeps the run's weighting roughly, and gives no count away.
                    clients[name]["weight"] = int(float(f"{weights[in_the_run] / min(weights.values()):.1g}"))
        return clients

    def _entry(self, entry: ClientEntry) -> dict[str, Any]:
        if not self._trains_on_sensitive(entry) and not self._rewrites_by_marks(entry):
            # Its rules serve the audit alone, and may spell out a secret. Columns bear on how a file is read.
            entry = entry.model_copy(update={"sensitive": Sensitive(columns=entry.sensitive.columns)})
        written = entry.model_dump(
            mode="json", exclude_defaults=True, exclude={"path", "partition", "defenses"}
        )
        return written if entry.defenses is None else {**written, "defenses": self._defenses(entry.defenses)}

    def _rewrites_by_marks(self, entry: ClientEntry) -> bool:
        """A plug-in may go by them without saying so."""
        return any(
            isinstance(mod, Defense)
            and (mod.needs_marks() or (overrides(mod, "rewrite") and not is_shipped("defense", each.name)))
            for each, mod in load_stack(
                self.plan.config.defenses if entry.defenses is None else entry.defenses
            )
        )

    def _trains_on_sensitive(self, entry: ClientEntry) -> bool:
        config = self.plan.config
        if find_task(config.task).learns_from != "entities" or entry.sensitive == Sensitive():
            return False
        return not self.plan.clients or not any(
            record.entities for record in read_corpus(entry, config.language).records
        )

    def _defenses(self, entries: tuple[PluginEntry, ...]) -> list[dict[str, Any]]:
        defenses = []
        for entry, mod in load_stack(entries):
            written = entry.model_dump(mode="json")
            place, _, attribute = entry.name.rpartition(":")
            if place.endswith(".py"):
                written["name"] = f"{self._carry('defense', '.py', Path(place).read_bytes())}:{attribute}"
            for option in mod.file_options if isinstance(mod, Defense) else ():
                if written[option]:
                    written[option] = self._public_text(DataSource.model_validate(written[option]), option)
            defenses.append(written)
        return defenses

    def _public_text(self, source: DataSource, option: str) -> str:
        """As JSON lines, which is among the few kinds of file that Flower bundles."""
        config = self.plan.config
        if source.is_builtin or source.is_on_hub:
            return source.path
        if Path(source.path).resolve() in {Path(each.path).resolve() for each in config.clients.values()}:
            raise InputError(f"A defense's `{option}` is a client's own file, and the project would hold it.")
        records = read_corpus(source, config.language).records
        lines = "".join(json.dumps(text_fields(each), ensure_ascii=False) + "\n" for each in records)
        return self._carry("public", ".jsonl", lines.encode())

    def _carry(self, stem: str, suffix: str, content: bytes) -> str:
        known = {held: name for name, held in self.files.items()}
        name = known.get(content, f"{stem}_{len(self.files) + 1}{suffix}")
        self.files[name] = content
        return name


def _rendered(client: str, private: bool) -> dict[str, bytes]:
    own = 'data="/data/records.jsonl" ledger="/var/lib/fedsim" config="/etc/federation/config.yaml"'
    values = {
        "version": metadata.version("fedsim"),
        "private": private,
        "node_config": shlex.quote(f'client="{client}" {own}'),
    }
    files = {}
    for template in sorted(_TEMPLATES.glob("*.j2")):
        text = jinja2.Template(template.read_text(encoding="utf-8"), keep_trailing_newline=True).render(
            values
        )
        files[f"{_PACKAGE}/{template.stem}" if template.stem.endswith(".py") else template.stem] = (
            text.encode()
        )
    return files


def _notes(config: Config, settings: dict[str, Any]) -> Iterator[str]:
    if config.private_seed != "random":
        yield "The fixed private_seed is left out. Each node draws a secret one."
    if config.privacy_ledger:
        yield "privacy_ledger is left out. To go on from its accounts, copy each file to its node's ledger."
    if Path(config.model).is_dir():
        yield f"Every host needs the model's folder at {config.model}."
    stacks = [settings["defenses"], *(entry.get("defenses", ()) for entry in settings["clients"].values())]
    for name in dict.fromkeys(defense["name"] for stack in stacks for defense in stack):
        if not (is_shipped("defense", name) or ".py:" in name or name.startswith("flwr.")):
            yield f"The project does not hold the defense '{name}'. Install it on every host."
    for name, entry in settings["clients"].items():
        if entry.get("sensitive", {}).get("regex"):
            yield f"{name}: training goes by what `sensitive.regex` marks, so the project holds those rules."
    if not is_private(config):
        yield "No defense keeps a privacy account, so the nodes have no budget to hold to."
