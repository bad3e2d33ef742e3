"""Encoders other than BERT, as small untrained models."""

import pytest

from attacks.lamp import Lamp
from tests.attacks.test_engine import assert_agree, set_up
from tests.fedsim.models.untrained import untrained
from tests.helpers import RECORDS, attack, capture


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
