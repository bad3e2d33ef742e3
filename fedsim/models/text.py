"""Between token ids and readable text."""

import re
from collections.abc import Sequence

from fedsim.models import Tokenizer

HAN = "\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003134f"
_WIDE = f"{HAN}\u3000-\u303f\uff00-\uffef"
_SPACE_IN_CHINESE = re.compile(rf"(?<=[{_WIDE}]) | (?=[{_WIDE}])")


def text_ids(text: str, tokenizer: Tokenizer) -> list[int]:
    return tokenizer(text, add_special_tokens=False, verbose=False).input_ids


def as_text(ids: Sequence[int], tokenizer: Tokenizer) -> str:
    return _SPACE_IN_CHINESE.sub("", tokenizer.decode(list(ids), skip_special_tokens=True)).strip()
