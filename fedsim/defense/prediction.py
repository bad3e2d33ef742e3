"""What a saved model says of new texts, read as they were in training."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from fedsim.base.errors import InputError
from fedsim.data.encoding import IGNORED, Encoded, encode
from fedsim.data.pieces import Pieces
from fedsim.data.records import PAIR_SEPARATOR, Entity, Record
from fedsim.data.tags import outermost, spans_from_tags
from fedsim.data.tokenizing import tokenize
from fedsim.data.windows import Ranges, cut_up
from fedsim.defense.agreed import AgreedModel
from fedsim.defense.trained import PLAN, load_model
from fedsim.models import Model
from fedsim.models.families import family_of
from fedsim.training.batches import Batch


@torch.no_grad()
def predict(
    folder: str | Path, texts: Sequence[str | tuple[str, str]], load_code: bool = False
) -> list[Record]:
    """A `Record` for each text, with the `label`, `labels` or `entities` that a saved model gives it.

    A model trained under `long_text: windows` reads all of a text: labels follow from the mean of the
    windows' logits, and entities come from every window. Any other reads up to its `max_length`.

    Args:
        folder, load_code: As for `load_model`.
        texts: Each a text, or the two of a pair.
    """
    records = [_as_record(text) for text in ([texts] if isinstance(texts, str) else texts)]
    model, tokenizer = load_model(folder, load_code)
    agreed, family = AgreedModel.load(Path(folder).expanduser() / PLAN), family_of(model.config)
    task, names = agreed.objective, agreed.labels
    if task.is_self_supervised:
        raise InputError(f"A model for `task: {task.name}` has no labels to predict.")
    # A server that saw no data did not know whether it was pairs.
    family.set_segments(model.config, tokenizer if any(len(each.parts) == 2 for each in records) else None)
    length = min(tokenizer.model_max_length, family.longest_input(model))
    cuts = cut_up(records, tokenizer, length if agreed.long_text == "windows" else 2**31)
    predicted = []
    for record, cut in zip(records, cuts, strict=True):
        windows = [window for _, window in cut]
        logits = [
            _logits(model, agreed, each)
            for each in encode(windows, tokenizer, task="mlm", labels=(), max_length=length)
        ]
        if not task.per_token:
            answers = task.answers(task.predict(torch.stack(logits).mean(0)).tolist(), names)
            predicted.append(record.with_labels(map(str, answers)))
            continue
        entities = []
        for (ranges, _), pieces, own in zip(cut, tokenize(windows, tokenizer), logits, strict=True):
            tags = [names[index] for index in task.predict(own)[len(pieces.prefix) :]]
            entities += _entities(tags, pieces.first(pieces.room(length)), ranges)
        predicted.append(replace(record, entities=tuple(Entity(*span) for span in outermost(entities))))
    return predicted


def _as_record(text: str | Sequence[str]) -> Record:
    parts = [text] if isinstance(text, str) else text
    if not isinstance(parts, list | tuple) or [isinstance(each, str) for each in parts] not in (
        [True],
        [True] * 2,
    ):
        raise InputError("Give each text as a string, or as a pair of two strings.")
    return Record(PAIR_SEPARATOR.join(part.replace(PAIR_SEPARATOR, " ") for part in parts))


def _logits(model: Model, agreed: AgreedModel, window: Encoded) -> torch.Tensor:
    task = agreed.objective
    targets = len(window.ids) if task.per_token else task.choices(len(agreed.labels))[0]
    return Batch.of([replace(window, labels=[IGNORED] * targets)], model).logits(model)[0]


def _entities(tags: list[str], pieces: Pieces, ranges: Ranges) -> list[Entity]:
    """With offsets into the whole record. Only a word's first piece was trained, so its tag is the word's."""
    entities, offset = [], 0
    for places, (first, last) in zip(pieces.texts, ranges, strict=True):
        firsts = [at for at in places if at == places.start or pieces.words[at] != pieces.words[at - 1]]
        ends, shift = [*firsts[1:], places.stop], first - offset
        entities += [
            Entity(pieces.starts[firsts[start]] + shift, pieces.ends[ends[end - 1] - 1] + shift, kind)
            for start, end, kind in spans_from_tags([tags[at] for at in firsts])
        ]
        offset += last - first + len(PAIR_SEPARATOR)
    return entities
