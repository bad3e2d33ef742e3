"""Writing captures of a model that someone else built and trains."""

import copy
import glob
import math
import secrets
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, cast

import torch
import transformers

from fedsim.attack.summing import Received, SumWriter
from fedsim.attack.unused_rows import unused_rows
from fedsim.base.errors import InputError, RunError
from fedsim.base.tensors import Tensors
from fedsim.config.schema import PluginEntry
from fedsim.data.records import Language
from fedsim.defense.agreed import AgreedModel
from fedsim.defense.base import Client
from fedsim.defense.stacking import load_stack, try_configuring, tunings_of
from fedsim.foreign import noise
from fedsim.foreign.declared import Declared
from fedsim.foreign.names import Naming
from fedsim.models import Model, Tokenizer
from fedsim.models.adapters import adapter_options
from fedsim.models.building import blank_model, check_tokenizer, task_of
from fedsim.models.families import family_of
from fedsim.models.names import is_spare_copy
from fedsim.models.supported import check_supported
from fedsim.store.captures import MODEL_FOLDER, MODEL_PLAN, CaptureWriter, Sender, Sent
from fedsim.store.folder import RunFolder
from fedsim.training.settings import Training, training_of

_WRITERS = 4


class Outgoing(NamedTuple):
    stored: Sent
    # Every tensor of the message, by its name in the model.
    tensors: Tensors


class Reply(NamedTuple):
    answers: Outgoing
    senders: list[Sender]
    tensors: Tensors
    is_captured: bool = True
    weaknesses: tuple[str, ...] = ()


class Recorder:
    """Writes the captures of another app, and changes nothing that it is given."""

    def __init__(
        self,
        model: Model,
        tokenizer: Tokenizer,
        declared: Declared,
        names: Sequence[str] | None = None,
        built_by: tuple[PluginEntry, ...] = (),
    ) -> None:
        model = _without_wrappers(model)
        self.declared, self.tokenizer, self.naming = declared, tokenizer, Naming(model, names)
        self.stack = load_stack(declared.defenses)
        if tunings := tunings_of(self.stack):
            raise InputError(f"The model shows what trains. Leave {tunings[0].name} out of `defenses`.")
        self._core = getattr(model, "get_base_model", lambda: model)()
        plan = _plan_of(model, self._core, declared.language)
        check_tokenizer(tokenizer, self._core.config)
        own = {"tunings": built_by, "pairs": declared.pairs, "segment_ids": declared.segment_ids}
        self.plan = plan.model_copy(update={**own, "answers_only": declared.answers_only})
        self._refuse_unknown_architecture()
        self._described, self._repeats = False, noise.Repeats()
        self._has_shown_segments = False

    def open(self, out: Path | None) -> RunFolder:
        folder = RunFolder.create(out)
        self._writer = CaptureWriter(folder.captures, self.plan.run_id)
        self._sums = SumWriter(self._writer)
        return folder

    def sent(
        self, round_number: int, arrays: Mapping[str, torch.Tensor], is_captured: bool = True
    ) -> Outgoing:
        named = self.naming.named(arrays)
        trained = self._trained(named)
        if not trained:
            raise InputError("None of the tensors in the message is trainable in the model that was passed.")
        if not self._described:
            rest = {
                name: tensor
                for name, tensor in {**self.naming.state, **named}.items()
                if not self.naming.is_copy(name)
            }
            frozen = {name: tensor for name, tensor in rest.items() if name not in trained}
            self._writer.write_parts(self.plan, self._core.config, self.tokenizer, frozen)
            self._described = True
        store = self._writer.write_sent if is_captured else Sent.of
        return Outgoing(store(round_number, trained), named)

    def describe(
        self, examples: Mapping[str, int | None], sent: Outgoing, arrays: Mapping[str, torch.Tensor]
    ) -> Reply:
        """A checked reply, for `keep`. `examples` has the number that each contributor states."""
        whole, named, who = sent.tensors, self.naming.named(arrays), ", ".join(examples)
        weights = self._trained(whole)
        if missing := [name for name in weights if name not in named]:
            raise RunError(f"The reply of {who} lacks {missing[0]}, which it was sent.")
        reply = {name: named[name] for name in weights}
        trainings = list(map(self.training, examples.values()))
        self.refuse_other_upload(weights, reply, who)
        for name in named.keys() - weights.keys():
            before = whole.get(name, self.naming.state[name])
            # A mean of equal numbers, as under secure aggregation, may differ from them a little.
            if len(examples) == 1 and self.declared.upload == "weights" and not _same(named[name], before):
                raise InputError(
                    f"{who} trained {name}, which is frozen in the model that was passed, or was not sent."
                )
        # A client may have frozen what the server's copy of the model has not.
        still = [glob.escape(name) for name in reply if _same(reply[name], weights[name])]
        frozen, defenses = still if len(still) < len(reply) else (), tuple(each.entry for each in self.stack)
        senders = [
            Sender(name, training.replace(frozen=frozen), defenses, self._records(count), count)
            for (name, count), training in zip(examples.items(), trainings, strict=True)
        ]
        return Reply(sent, senders, reply)

    def keep(self, replies: Sequence[Reply]) -> None:
        """One round's replies. `finish` must follow."""
        if self.stack:
            replies = self._with_faults_of_noise(replies)
        else:
            self._settle_segments(replies)
        # Side by side, since writing is nearly all that an audit adds to a round.
        with ThreadPoolExecutor(_WRITERS) as writers:
            self._sums.add(list(writers.map(self._keep, replies)))

    def finish(self, arrays: Mapping[str, torch.Tensor] | None = None) -> None:
        """`arrays` are the global model after the round, if it changed."""
        self._sums.finish(self._trained(self.naming.named(arrays)) if arrays else None)
        self._sums.prune()

    def _with_faults_of_noise(self, replies: Sequence[Reply]) -> list[Reply]:
        faults = []
        for reply in replies:
            training = reply.senders[0].training
            change = noise.largest_change(self._trained(reply.answers.tensors), reply.tensors, training)
            self._repeats.add(change)
            # A mean has less noise, and so may what another defense has changed.
            is_whole = len(reply.senders) == len(self.stack) == 1
            faults.append([noise.TOO_LITTLE] if is_whole and noise.has_too_little(change, training) else [])
        shared = [noise.REPEATED] if self._repeats.found else []
        return [
            reply._replace(weaknesses=(*reply.weaknesses, *own, *shared))
            for reply, own in zip(replies, faults, strict=True)
        ]

    def _settle_segments(self, replies: Sequence[Reply]) -> None:
        """Where the table of segments trains, it shows whether the app uses a second one."""
        family = family_of(self._core.config)
        table = family.path(f"{family.token_types}.weight")
        for reply in (each for each in replies if len(each.tensors.get(table, ())) > 1):
            sent, after = reply.answers.tensors[table], reply.tensors[table]
            used = after.any(1) if self.declared.upload == "gradients" else ~unused_rows(sent, after)
            self._has_shown_segments |= bool(used[1])
            shown = {"pairs": self.plan.pairs or bool(used[1]), "segment_ids": self._has_shown_segments}
            if used.any() and (plan := self.plan.model_copy(update=shown)) != self.plan:
                self.plan = plan
                self.plan.save(self._writer.folder / MODEL_FOLDER / MODEL_PLAN)

    def _keep(self, reply: Reply) -> Received:
        capture = self._writer.describe(reply.answers.stored, reply.senders, reply.tensors, declared=True)
        capture = capture.model_copy(update={"weaknesses": reply.weaknesses})
        if reply.is_captured:
            self._writer.keep(capture, reply.tensors)
        examples = sum(each.examples or 1 for each in reply.senders)
        return Received(
            capture, self._trained(reply.answers.tensors), reply.tensors, examples, reply.is_captured
        )

    def _trained(self, named: Tensors) -> Tensors:
        return {name: named[name] for name in self.naming.trained if name in named}

    def refuse_other_upload(self, weights: Tensors, reply: Tensors, who: str) -> None:
        """Read as the wrong kind, an update would look like noise. The largest matrix tells."""
        name = max(
            weights,
            key=lambda name: float(weights[name][..., :64].float().norm()) * (weights[name].dim() == 2),
        )
        before, after = (tensors[name][..., :64].float().flatten() for tensors in (weights, reply))
        # However much noise is added to weights, they still hold what was sent.
        held = float(after @ before / (before @ before))
        doubt = 5 * float((after - held * before).std() / before.norm())
        if self.declared.upload == "weights" and held + doubt < 0.5:
            raise InputError(
                f"The reply of {who} does not hold weights. Send the weights after training, or gradients"
                " with upload='gradients'."
            )
        if self.declared.upload == "gradients" and abs(held - 1) + doubt < 0.1:
            raise InputError(f"The reply of {who} holds weights, but upload is 'gradients'.")

    def _records(self, examples: int | None) -> int | None:
        return self.declared.epochs * examples if self.declared.epochs and examples else None

    def training(self, examples: int | None) -> Training:
        declared, config = self.declared, self._core.config
        if declared.epochs and not examples:
            raise InputError(
                "`epochs` needs each reply to state its number of examples. Give `steps` instead."
            )
        training = training_of(
            declared,
            declared.batch_size,
            declared.steps,
            declared.epochs,
            examples if declared.epochs else None,
            upload=declared.upload,
            max_length=declared.max_length or family_of(config).longest_input(self._core),
            dropout=None if declared.dropout else 0.0,
        )
        client = Client("of the app", examples or training.batch_size)
        training = try_configuring(self.stack, training, client).replace(gradient=None)
        if declared.epochs and training.sampling == "poisson":
            # Opacus spreads an epoch evenly over its steps, and divides the noise by that expected size.
            steps = math.ceil(client.records / training.batch_size)
            return training.replace(batch_size=client.records // steps)
        return training

    def _refuse_unknown_architecture(self) -> None:
        with torch.device("meta"):
            rebuilt = blank_model(copy.deepcopy(self._core.config), self.plan.task)
            self.plan.tune(rebuilt)
        model_names = {name for name in self.naming.state if not is_spare_copy(name)}
        if differing := sorted(model_names ^ set(rebuilt.state_dict())):
            raise InputError(
                f"Attacks rebuild the model from its config, and that differs from yours in {differing[0]}. "
                "Only transformers' own models, with or without one adapter, can be audited."
            )


def _without_wrappers(model: Model) -> Model:
    """What Opacus, Lightning, DataParallel or torch.compile hold: the one part with all the parameters."""
    if isinstance(model, transformers.PreTrainedModel) or "base_model" in dict(model.named_children()):
        return model
    count = len(list(model.parameters()))
    whole = [part for part in model.children() if len(list(part.parameters())) == count]
    return _without_wrappers(cast(Model, whole[0])) if whole else model


def _same(reply: torch.Tensor, sent: torch.Tensor) -> bool:
    return torch.equal(reply, sent.to(reply))


def _plan_of(model: Model, core: Model, language: Language) -> AgreedModel:
    if not isinstance(core, transformers.PreTrainedModel):
        raise InputError(f"The model is a {type(core).__name__}. Pass a transformers model, such as BERT.")
    check_supported(core.config)
    adapters = list(getattr(model, "peft_config", {}).values())
    if len(adapters) > 1:
        raise InputError("The model has several adapters, and fedsim audits one.")
    task = task_of(core)
    family_of(core.config).check_task(core.config, task)
    labels = {} if task.is_self_supervised else core.config.id2label
    return AgreedModel(
        name=core.config.name_or_path,
        task=task.name,
        language=language,
        labels=tuple(str(labels[index]) for index in sorted(labels)),
        run_id=secrets.token_hex(8),
        adapter=adapter_options(adapters[0].to_dict()) if adapters else None,
    )
