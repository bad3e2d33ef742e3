"""A BERT that needs no download."""

from pathlib import Path

import transformers

from fedsim.base.seeds import seeded
from fedsim.models.hub import quietly


def untrained_bert(folder: Path, text: str, **settings: float) -> str:
    """It knows the words of `text`, and is BERT-base but for `settings`. Returns its name."""
    config = transformers.BertConfig(**settings)
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(set(text.split()))]
    tokens += [f"word{number}" for number in range(config.vocab_size - len(tokens))]
    with quietly(), seeded(0):
        transformers.BertTokenizer(
            vocab={token: index for index, token in enumerate(tokens)}
        ).save_pretrained(folder)
        transformers.BertModel(config).save_pretrained(folder)
    return str(folder)
