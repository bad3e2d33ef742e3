"""A record as a language model writes it: its turns in the chat template, and which tokens carry a loss."""

import functools
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from fedsim.base.errors import InputError
from fedsim.data.pieces import Pieces
from fedsim.data.records import ASSISTANT, PAIR_SEPARATOR, USER, Entity, Record

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

# An attribute of the tokenizer of a causal task. Its value says whether only answers carry a loss.
_ANSWERS_ONLY = "writes_answers_only"
# Stands in for a turn's text, to show where the template puts it. No template holds these characters.
_PLACE, _PLACES = "\ue000{}\ue001", re.compile("\ue000\\d+\ue001")


def set_writing(tokenizer: Any, answers_only: bool, chat_template: str | None) -> None:
    """Have `tokenize` lay records out for a causal task."""
    if tokenizer.eos_token_id is None:
        raise InputError("A language model needs a tokenizer with an eos_token, which ends each record.")
    setattr(tokenizer, _ANSWERS_ONLY, answers_only)
    tokenizer.chat_template = chat_template or tokenizer.chat_template


def writes(tokenizer: "Tokenizer") -> bool:
    return _ANSWERS_ONLY in vars(tokenizer)


def as_written(record: Record, tokenizer: "Tokenizer") -> Pieces:
    """The ids of a chat are those of `apply_chat_template`. Any other record ends with the eos_token."""
    turns, answers_only = _turns(record), getattr(tokenizer, _ANSWERS_ONLY)
    if answers_only and not turns[0].type:
        raise InputError(
            "`answers_only` needs records with answers, and these are plain text. Name two columns, as in"
            " `text: [instruction, response]`, or give chat messages."
        )
    in_template = bool(record.turns or (len(turns) == 2 and tokenizer.chat_template))
    if in_template:
        text, turns, shifts = _in_template(record.text, turns, tokenizer)
    else:
        text, shifts = record.text.replace(PAIR_SEPARATOR, "\n"), [0] * len(turns)
    (encoding,) = tokenizer(
        text, add_special_tokens=not in_template, split_special_tokens=not in_template, verbose=False
    ).encodings
    ids, words, ranges = encoding.ids, encoding.word_ids, _places(encoding, turns, shifts)
    # What the template adds covers no character.
    starts, ends = [0] * len(ids), [0] * len(ids)
    for (start, end, _), shift, places in zip(turns, shifts, ranges, strict=True):
        for side, found in enumerate((starts, ends)):
            own = (
                min(max(offsets[side] - shift, start), end)
                for offsets in encoding.offsets[places.start : places.stop]
            )
            found[places.start :] = [*own, *[end] * (len(ids) - places.stop)]
    if not in_template and ids[-1:] != [tokenizer.eos_token_id]:
        ids = [*ids, tokenizer.eos_token_id]
    first, last = ranges[0].start, ranges[-1].stop
    texts = ranges if len(record.parts) == 2 else [range(first, last)]
    return Pieces(
        prefix=ids[:first],
        ids=ids[first:last],
        suffix=ids[last:],
        starts=starts[first:last],
        ends=ends[first:last],
        words=words[first:last],
        texts=[range(each.start - first, each.stop - first) for each in texts],
        has_loss=_in_answers(ids, turns, ranges, tokenizer) if answers_only else [True] * len(ids),
    )


def _turns(record: Record) -> list[Entity]:
    """A pair is a question and its answer. Plain text is one turn without a role."""
    if record.turns or len(record.parts) == 1:
        return list(record.turns) or [Entity(0, len(record.text), "")]
    end = len(record.parts[0])
    return [Entity(0, end, USER), Entity(end + len(PAIR_SEPARATOR), len(record.text), ASSISTANT)]


def _places(encoding: Any, turns: Sequence[Entity], shifts: Sequence[int]) -> list[range]:
    """Each turn's tokens."""
    offsets, is_added, ranges, place = encoding.offsets, encoding.special_tokens_mask, [], 0
    for (start, end, _), shift in zip(turns, shifts, strict=True):
        # Some tokenizers give white space no width.
        while place < len(offsets) and (
            is_added[place] or max(offsets[place][1], offsets[place][0] + 1) <= start + shift
        ):
            place += 1
        first = place
        while place < len(offsets) and not is_added[place] and offsets[place][0] < end + shift:
            place += 1
        ranges.append(range(first, place))
    return ranges


def _in_answers(
    ids: Sequence[int], turns: Sequence[Entity], ranges: Sequence[range], tokenizer: "Tokenizer"
) -> list[bool]:
    """The special token that closes an answer belongs to it, or the model would never learn to stop."""
    found, special = [False] * len(ids), tokenizer.added_tokens_decoder
    following = [*(each.start for each in ranges[1:]), len(ids)]
    for turn, places, limit in zip(turns, ranges, following, strict=True):
        if turn.type == ASSISTANT:
            end = next(
                (place + 1 for place in range(places.stop, limit) if ids[place] in special), places.stop
            )
            found[places.start : end] = [True] * (end - places.start)
    return found


def _in_template(
    text: str, turns: Sequence[Entity], tokenizer: "Tokenizer"
) -> tuple[str, list[Entity], list[int]]:
    """The template's text, the turns as far as it keeps them, and how far it moves each."""
    roles = [turn.type for turn in turns]
    render = functools.partial(_rendered, tokenizer, roles)
    whole = render([text[start:end] for start, end, _ in turns])
    around = _PLACES.split(render([_PLACE.format(number) for number in range(len(turns))]))
    for kept in (
        (list(turns), [_trimmed(text, turn) for turn in turns]) if len(around) == len(turns) + 1 else ()
    ):
        rebuilt, shifts = around[0], []
        for (start, end, _), after in zip(kept, around[1:], strict=True):
            shifts.append(len(rebuilt) - start)
            rebuilt += text[start:end] + after
        if rebuilt == whole:
            return whole, kept, shifts
    raise InputError(
        f"The chat template changes or leaves out a turn of a chat with the roles {', '.join(roles)}, so the"
        " audit would be of other text than the records'. Set `chat_template` to one that keeps each turn."
    )


def _trimmed(text: str, turn: Entity) -> Entity:
    own = text[turn.start : turn.end]
    start = turn.end - len(own.lstrip())
    return Entity(start, start + len(own.strip()), turn.type)


def _rendered(tokenizer: "Tokenizer", roles: Sequence[str], texts: Sequence[str]) -> str:
    if not tokenizer.chat_template:
        raise InputError(
            "The records are chats, and the model's tokenizer has no chat template. Set `chat_template`, or"
            " choose a model that has one, such as HuggingFaceTB/SmolLM2-135M-Instruct."
        )
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]
    try:
        return str(tokenizer.apply_chat_template(messages, tokenize=False))
    except Exception as error:  # A template may raise anything.
        raise InputError(f"The chat template fails on the roles {', '.join(roles)}: {error}") from error
