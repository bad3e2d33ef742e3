"""Between token ids, readable text and the words that ROUGE counts."""

import re
from collections.abc import Sequence

from fedsim.models import Tokenizer

_HAN = "\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003134f"
_WIDE = f"{_HAN}\u3000-\u303f\uff00-\uffef"
_WORD = re.compile(rf"[{_HAN}]|[^\W_{_HAN}]+")
_SPACE_IN_CHINESE = re.compile(rf"(?<=[{_WIDE}]) | (?=[{_WIDE}])")


def text_ids(text: str, tokenizer: Tokenizer) -> list[int]:
    return tokenizer(text, add_special_tokens=False, verbose=False).input_ids


def as_text(ids: Sequence[int], tokenizer: Tokenizer) -> str:
    return _SPACE_IN_CHINESE.sub("", tokenizer.decode(list(ids), skip_special_tokens=True)).strip()


def words(text: str) -> list[str]:
    """Words of any script, and Chinese by character. rouge-score's own tokenizer keeps only ASCII."""
    return _WORD.findall(text.lower())
