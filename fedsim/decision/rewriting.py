"""What a rewriting left of a client's identifiers, and which of those the attacks read."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

from fedsim.store.attack_result import AttackResult
from fedsim.store.evidence import Count, MissedValue
from fedsim.store.results import Identifiers, ReadValue
from fedsim.store.truth import Identifier

Left = TypeVar("Left", Identifier, MissedValue)


def _key(each: Identifier | MissedValue) -> str:
    return "".join(each.value.casefold().split())


def _distinct(mentions: Iterable[Left]) -> dict[str, Left]:
    """Of each value, the mention of which most is left."""
    return {_key(each): each for each in sorted(mentions, key=lambda each: (each.is_whole, len(each.left)))}


def count_identifiers(
    sent: Sequence[Identifier], results: Sequence[AttackResult], client: str
) -> Identifiers:
    """`sent` has those of the whole training. A value counts once, and as read only beside a leak."""
    values = _distinct(sent).values()
    attacked = [
        (result, each)
        for result in results
        if result.rewritten
        for each in result.rewritten.missed
        if result.update.contributors[each.contributor] == client
    ]
    read = [(result, each) for result, each in attacked if result.leak and each.is_read]
    in_place = _distinct(each for result, each in read if result.text)
    anyhow = _distinct(each for _, each in read) | in_place
    return Identifiers(
        marked=len(values),
        missed=sum(each.is_whole for each in values),
        missed_in_part=sum(bool(each.left) and not each.is_whole for each in values),
        read=Count(exposed=len(in_place), of=len(_distinct(each for _, each in attacked))),
        read_as_words=len(anyhow) - len(in_place),
        read_back=max(
            (each.rewritten.values_read_back for each in results if each.leak and each.rewritten), default=0
        ),
        values_read=[
            ReadValue(type=each.type, value=each.value, read=each.left, in_its_record=key in in_place)
            for key, each in reversed(anyhow.items())
        ],
    )
