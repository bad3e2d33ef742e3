"""Small models with random weights."""

import transformers

from fedsim.models.hub import load_tokenizer
from tests.helpers import TINY

# As in the published checkpoints, but for a window that short records outgrow.
_OWN = {
    "deberta-v2": {
        "relative_attention": True,
        "position_buckets": 8,
        "norm_rel_ebd": "layer_norm",
        "share_att_key": True,
        "pos_att_type": ["p2c", "c2p"],
        "position_biased_input": False,
    },
    "modernbert": {
        "local_attention": 4,
        "classifier_pooling": "mean",
        **dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 1),
    },
    "llama": {"num_key_value_heads": 1},
    "albert": {"embedding_size": 64},
    "electra": {"embedding_size": 64},
}


def small_config(kind, width=32, **options):
    sizes = {"vocab_size": 30522, "num_hidden_layers": 2, "num_attention_heads": 2, "pad_token_id": 0}
    inner = {"hidden_dim" if kind == "distilbert" else "intermediate_size": 4 * width}
    own = _OWN.get(kind, {}) | ({"pooler_hidden_size": width} if kind == "deberta-v2" else {})
    return transformers.AutoConfig.for_model(
        kind, hidden_size=width, **{"initializer_range": 0.08, **sizes, **inner, **own, **options}
    )


def untrained(tmp_path, kind, width=32, **options):
    transformers.set_seed(0)
    transformers.AutoModel.from_config(small_config(kind, width, **options)).save_pretrained(
        tmp_path / "model"
    )
    load_tokenizer(TINY).save_pretrained(tmp_path / "model")
    return str(tmp_path / "model")
