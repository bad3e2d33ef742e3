"""Encoders other than BERT, as small untrained models."""

import pytest
import transformers

from attacks.lamp import Lamp
from fedsim.models import load_tokenizer
from tests.attacks.test_engine import assert_agree, set_up
from tests.helpers import RECORDS, TINY, attack, capture

SIZES = {"vocab_size": 30522, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "pad_token_id": 0}


@pytest.mark.parametrize("kind", ["roberta", "distilbert", "albert"])
def test_the_engine_and_token_set_cover_it(tmp_path, kind):
    narrow = {"hidden_dim" if kind == "distilbert" else "intermediate_size": 64}
    config = transformers.AutoConfig.for_model(kind, **SIZES, **narrow)
    transformers.set_seed(0)
    transformers.AutoModel.from_config(config).save_pretrained(tmp_path / "model")
    load_tokenizer(TINY).save_pretrained(tmp_path / "model")
    folder = capture(tmp_path / "run", RECORDS[:2], model=str(tmp_path / "model"), dropout=0.1)
    assert_agree(*set_up(folder, Lamp()))
    assert attack(folder, "token_set")["token_recovery"] == 100
