"""Model families, one a file, found by `model_type`. docs/models.md shows how to add one."""

import functools
from collections import Counter
from collections.abc import Iterable

import transformers

from fedsim.base.plugins import subclasses_in
from fedsim.models import ModelConfig
from fedsim.models.families._base import Family, Head, Layer
from fedsim.models.families._block import Block
from fedsim.models.families._unlisted import Unlisted
from fedsim.models.names import plain_name

__all__ = ["Block", "Family", "Head", "Layer", "families", "family_among", "family_of"]


@functools.cache
def families() -> tuple[Family, ...]:
    return tuple(kind() for kind in subclasses_in(__name__, Family).values())


def family_of(config: ModelConfig) -> Family:
    """A model's `Family`.

    Args:
        config: From transformers.
    """
    for family in families():
        if config.model_type in family.model_types:
            return family
    encoder = transformers.MODEL_MAPPING[type(config)]
    return Unlisted(encoder.base_model_prefix)


def family_among(names: Iterable[str]) -> Family:
    """The `Family` where only tensors are at hand.

    Args:
        names: The tensors'.
    """
    plain = list(map(plain_name, names))
    prefixes = Counter(name.partition(".")[0] for name in plain)
    # Families may share a prefix.
    if known := [family for family in families() if family.prefix in prefixes]:
        return max(
            known, key=lambda family: sum(family.is_in_layers(n) or n == family.word_table for n in plain)
        )
    return Unlisted(max(prefixes, key=prefixes.__getitem__, default=""))
