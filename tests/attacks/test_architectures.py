"""Encoders other than BERT, as small untrained models."""

import pytest
import transformers

from attacks.lamp import Lamp
from fedsim.models import load_tokenizer
from tests.attacks.test_engine import assert_agree, set_up
from tests.helpers import RECORDS, TINY, attack, capture

SIZES = {"vocab_size": 30522, "num_hidden_layers": 2, "num_attention_heads": 2, "pad_token_id": 0}


def untrained(tmp_path, kind, width):
    inner = {"hidden_dim" if kind == "distilbert" else "intermediate_size": 4 * width}
    config = transformers.AutoConfig.for_model(
        kind, hidden_size=width, initializer_range=0.08, **SIZES, **inner
    )
    transformers.set_seed(0)
    transformers.AutoModel.from_config(config).save_pretrained(tmp_path / "model")
    load_tokenizer(TINY).save_pretrained(tmp_path / "model")
    return str(tmp_path / "model")


@pytest.mark.parametrize("kind", ["roberta", "distilbert", "albert"])
def test_the_engine_and_token_set_cover_it(tmp_path, kind):
    folder = capture(tmp_path / "run", RECORDS[:2], model=untrained(tmp_path, kind, 32), dropout=0.1)
    assert_agree(*set_up(folder, Lamp()))
    assert attack(folder, "token_set")["token_recovery"] == 100


@pytest.mark.parametrize("kind", ["roberta", "distilbert"])
def test_untangle_covers_it(tmp_path, kind):
    row = attack(capture(tmp_path / "run", RECORDS[:2], model=untrained(tmp_path, kind, 128)), "untangle")
    assert row["certified"] == [True, True]
    assert row["exact"] == 100


def test_untangle_names_an_architecture_that_it_does_not_know(tmp_path):
    row = attack(capture(tmp_path / "run", model=untrained(tmp_path, "albert", 32)), "untangle")
    assert row["status"] == "not_applicable"
    assert "albert" in row["reason"]
