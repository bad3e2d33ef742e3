"""Which records a client's own code runs through a transformers model, and which of them it trains on."""

import contextlib
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, cast

import torch
import transformers
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.nn.utils.rnn import pad_sequence

from fedsim.base.errors import InputError
from fedsim.data.encoding import IGNORED
from fedsim.data.tags import OUTSIDE, spans_from_tags
from fedsim.data.tasks import Task
from fedsim.models import Model, ModelConfig
from fedsim.models.building import task_of
from fedsim.store.truth import TrueRecord

# So many entries of an encoder's output identify a record, to a precision that float16 keeps.
_COMPARED_ENTRIES, _TOLERANCE = 32, 1e-3


@dataclass
class Pass:
    ids: torch.Tensor
    mask: torch.Tensor
    tags: dict[int, str]
    # For each row, how many tokens the model was given outside the first segment.
    second_segments: list[int] | None = None
    labels: torch.Tensor | None = None
    # The task of the model around the encoder, if it is one of transformers' own.
    task: Task | None = None
    # The rows that a backward pass brought a gradient.
    reached: set[int] = field(default_factory=set)

    def watch(self, output: object) -> bool:
        """False if no backward pass can come through `output`."""
        outputs = [
            tensor
            for tensor in _tensors(output)
            if tensor.requires_grad and tensor.shape[:1] == self.ids.shape[:1]
        ]
        for tensor in outputs:
            tensor.register_hook(self._reach)
        return bool(outputs)

    def _reach(self, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            self.reached.update(gradient[..., None].flatten(1).any(1).nonzero()[:, 0].tolist())

    def rows(self) -> list[tuple[int, ...]]:
        return [tuple(ids[mask].tolist()) for ids, mask in zip(self.ids, self.mask, strict=True)]

    def trained(self) -> list[TrueRecord]:
        return [self._record(row) for row in sorted(self.reached)]

    def records(self) -> list[TrueRecord]:
        return [self._record(row) for row in range(len(self.ids))]

    def _record(self, row: int) -> TrueRecord:
        mask = self.mask[row]
        ids = self.ids[row][mask]
        row_labels = ids[:0] if self.labels is None else self.labels[row].reshape(-1)
        if len(row_labels) < 2 or (self.task and not self.task.per_token):
            return TrueRecord.bare(ids.tolist(), row_labels.tolist())
        labels = row_labels[mask]
        if self.task and self.task.is_causal:
            return TrueRecord.bare(ids.tolist(), [IGNORED, *labels[1:].tolist()])
        if self.task and self.task.masks_tokens:
            unmasked = labels.where(labels != IGNORED, ids).tolist()
            return TrueRecord(text="", ids=unmasked, labels=labels.tolist(), spans=[], given=ids.tolist())
        return TrueRecord(
            text="", ids=ids.tolist(), labels=labels.tolist(), spans=self._spans(labels.tolist())
        )

    def _spans(self, labels: list[int]) -> list[tuple[int, int, str]]:
        """An entity runs on over the unlabelled pieces of its last word. Nameless labels mark nothing."""
        if OUTSIDE not in self.tags.values():
            return []
        places = [place for place, label in enumerate(labels) if label != IGNORED]
        ends = [*places[1:], len(labels) - 1]
        spans = spans_from_tags([self.tags[labels[place]] for place in places])
        return [(places[start], max(ends[end - 1], places[end - 1] + 1), kind) for start, end, kind in spans]


def _tensors(output: object) -> Iterator[torch.Tensor]:
    if isinstance(output, torch.Tensor):
        yield output
    elif isinstance(output, Mapping | tuple | list):
        for part in output.values() if isinstance(output, Mapping) else output:
            yield from _tensors(part)


class Outputs:
    """A frozen encoder's outputs, by which a record is known again when a head trains on cached ones."""

    def __init__(self) -> None:
        self._by_ids: dict[tuple[int, ...], torch.Tensor] = {}
        self._stacked: tuple[list[tuple[int, ...]], torch.Tensor] | None = None

    def add(self, seen: Pass, output: object) -> None:
        """The usual poolings: the first token's state, the mean of all, and the pooler's output."""
        states, *others = (each.detach()[..., :_COMPARED_ENTRIES].cpu().double() for each in _tensors(output))
        mean = (states * seen.mask[..., None]).sum(1) / seen.mask.sum(1, keepdim=True).clamp_min(1)
        pooled = torch.stack([states[:, 0], mean, *(each for each in others if each.dim() == 2)], 1)
        self._by_ids |= zip(seen.rows(), pooled, strict=True)
        self._stacked = None

    def records_behind(self, given: torch.Tensor) -> list[tuple[int, ...]]:
        """The ids behind each row of a layer's input. Empty unless all are known."""
        if not self._by_ids:
            return []
        self._stacked = self._stacked or (
            [ids for ids, pooled in self._by_ids.items() for _ in pooled],
            torch.cat(list(self._by_ids.values())),
        )
        owners, known = self._stacked
        rows = (given[:, 0] if given.dim() == 3 else given)[..., :_COMPARED_ENTRIES].cpu().double()
        if rows.shape[1:] != known.shape[1:]:
            return []
        distances, places = torch.cdist(rows, known).min(1)
        is_known = bool((distances <= _TOLERANCE * rows.norm(dim=1)).all())
        return [owners[place] for place in places.tolist()] if is_known else []


class Watcher:
    def __init__(self, outputs: Outputs) -> None:
        self.passes: list[Pass] = []
        self.model_name = ""
        # Whether a layer was trained on inputs that no known record is behind.
        self.has_missed_records = False
        self._outputs, self._thread = outputs, threading.get_ident()
        # How many of transformers' models are in their forward pass.
        self._depth = 0
        # The latest pass, if its token ids are known.
        self._current: Pass | None = None
        # Behind a frozen encoder, a backward pass goes no further than the first layer that trains.
        self._awaits_trained_layer = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with (
            register_module_forward_pre_hook(self._before),
            register_module_forward_hook(self._after, with_kwargs=True),
        ):
            yield

    def _before(self, module: torch.nn.Module, arguments: tuple[object, ...]) -> None:
        if threading.get_ident() == self._thread:
            self._depth += isinstance(module, transformers.PreTrainedModel)

    def _after(
        self, module: torch.nn.Module, arguments: tuple[Any, ...], options: dict[str, Any], output: object
    ) -> None:
        """The encoder shows the tokens. The model around it, which returns later, shows the labels."""
        if threading.get_ident() != self._thread:
            return
        given, is_model = next(iter(arguments), None), isinstance(module, transformers.PreTrainedModel)
        model, self._depth = cast(Model, module), self._depth - is_model
        if is_model and model.base_model is module:
            self._begin(model.config, options.get("input_ids", given), options)
            if self._current and not any(tensor.requires_grad for tensor in _tensors(output)):
                self._outputs.add(self._current, output)
        elif not self._current and "prompt_encoder" in dict(module.named_children()):
            # peft puts a learnt prompt before the embeddings, so its encoder is given no ids.
            self._begin(model.config, options.get("input_ids", given), options)
        elif not self._depth and not any(module.named_children()) and _could_be_cached(given):
            self._follow(cast(torch.Tensor, given), output)
        if not (last := self._current):
            return
        if is_model and options.get("logits_to_keep") == 1 and not torch.is_grad_enabled():
            # A step of `generate`, whose input is no record.
            self._current = None
            self.passes.pop()
            return
        if (is_model or self._awaits_trained_layer) and last.watch(output):
            self._awaits_trained_layer = False
        labels = options.get("labels")
        if not isinstance(labels, torch.Tensor):
            return
        if is_model:
            with contextlib.suppress(InputError):
                last.task = task_of(model)
        if last.task and last.task.learns_from == "labels":
            # Smoothed labels are no record's own.
            last.labels = labels.long().cpu() if torch.equal(labels, labels.round()) else None
        elif labels.shape in (last.ids.shape, last.ids.shape[:1]):
            last.labels = None if labels.is_floating_point() else labels.cpu().clone()

    def _begin(self, config: ModelConfig, ids: torch.Tensor | None, options: dict[str, Any]) -> None:
        self._current, self._awaits_trained_layer = None, torch.is_grad_enabled()
        if ids is None:
            return
        given, segments = options.get("attention_mask"), options.get("token_type_ids")
        # A learnt prefix takes the first places of the mask.
        padding = -1 if config.pad_token_id is None else config.pad_token_id
        mask = ids != padding if given is None else given[:, -ids.shape[1] :].bool()
        if segments is None or getattr(config, "type_vocab_size", 0) < 2:
            segments = torch.zeros_like(ids)
        self.model_name, counts = config.name_or_path, (segments.bool() & mask).sum(1).tolist()
        self._current = Pass(ids.cpu().clone(), mask.cpu(), config.id2label, counts)
        self.passes.append(self._current)

    def _follow(self, given: torch.Tensor, output: object) -> None:
        """A layer outside the encoder has been given something that no gradient flows back through."""
        if rows := self._outputs.records_behind(given):
            if not self._current or self._current.reached or self._current.rows() != rows:
                ids = pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=-1)
                self._current = Pass(ids, ids >= 0, {})
                self.passes.append(self._current)
            self._awaits_trained_layer = True
        elif not self._awaits_trained_layer:
            for tensor in (each for each in _tensors(output) if each.requires_grad):
                tensor.register_hook(lambda _: setattr(self, "has_missed_records", True))


def _could_be_cached(given: object) -> bool:
    return (
        torch.is_grad_enabled()
        and isinstance(given, torch.Tensor)
        and given.is_floating_point()
        and given.dim() in (2, 3)
        and not given.requires_grad
        # Opacus runs some layers again under vmap, for each record's gradient.
        and torch.func.debug_unwrap(given) is given
    )
