"""Models that need no download."""

from pathlib import Path

import transformers
from tokenizers import ByteLevelBPETokenizer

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


def untrained_decoder(folder: Path, kind: str, text: str, **settings: object) -> str:
    """Its tokenizer is learnt from `text`, and works as GPT-2's does. Returns its name."""
    learnt = ByteLevelBPETokenizer()
    learnt.train_from_iterator([text], 1000, 1, show_progress=False, special_tokens=["<|end|>", "<|turn|>"])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=learnt, eos_token="<|end|>")
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|turn|>"]})
    ends = dict.fromkeys(("bos_token_id", "eos_token_id"), tokenizer.eos_token_id)
    config = transformers.AutoConfig.for_model(kind, **{"vocab_size": len(tokenizer), **ends, **settings})
    with quietly(), seeded(0):
        tokenizer.save_pretrained(folder)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(folder)
