"""Between token ids and readable text."""

import re
from collections.abc import Sequence
from itertools import groupby

from fedsim.data.records import PAIR_DIVIDER, PAIR_SEPARATOR
from fedsim.models import Tokenizer

HAN = "\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003134f"
_WIDE = f"{HAN}\u3000-\u303f\uff00-\uffef"
_SPACE_IN_CHINESE = re.compile(rf"(?<=[{_WIDE}]) | (?=[{_WIDE}])")


def text_ids(text: str, tokenizer: Tokenizer) -> list[int]:
    """Without the special tokens around it. A pair, as shown or as stored, keeps those that divide it."""
    first, *others = (
        tokenizer(part, add_special_tokens=False, verbose=False).input_ids
        for part in text.replace(PAIR_DIVIDER, PAIR_SEPARATOR).split(PAIR_SEPARATOR)
    )
    for ids in others:
        first += divider_ids(tokenizer) + ids
    return first


def divider_ids(tokenizer: Tokenizer) -> list[int]:
    """What stands between the texts of a pair: one [SEP] for BERT, and two </s> for RoBERTa."""
    return [
        token for token in tokenizer("a", text_pair="a").input_ids[:-1] if token == tokenizer.sep_token_id
    ]


def as_text(ids: Sequence[int], tokenizer: Tokenizer) -> str:
    """The texts of a pair get `PAIR_DIVIDER` between them."""
    divider = tokenizer.sep_token_id
    parts = (
        _SPACE_IN_CHINESE.sub("", tokenizer.decode(list(part), skip_special_tokens=True)).strip()
        for is_divider, part in groupby(ids, lambda token: token == divider)
        if not is_divider
    )
    return PAIR_DIVIDER.join(filter(None, parts))
