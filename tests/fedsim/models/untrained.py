"""Small encoders with random weights."""

import transformers

from fedsim.models.hub import load_tokenizer
from tests.helpers import TINY


def small_config(kind, width=32, **options):
    sizes = {"vocab_size": 30522, "num_hidden_layers": 2, "num_attention_heads": 2, "pad_token_id": 0}
    inner = {"hidden_dim" if kind == "distilbert" else "intermediate_size": 4 * width}
    return transformers.AutoConfig.for_model(
        kind, hidden_size=width, initializer_range=0.08, **{**sizes, **inner, **options}
    )


def untrained(tmp_path, kind, width=32, **options):
    transformers.set_seed(0)
    transformers.AutoModel.from_config(small_config(kind, width, **options)).save_pretrained(
        tmp_path / "model"
    )
    load_tokenizer(TINY).save_pretrained(tmp_path / "model")
    return str(tmp_path / "model")
