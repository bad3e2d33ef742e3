import random

import pytest
import torch
import transformers

from attacks.lamp import Lamp
from attacks.lamp.baseline import BaselineLamp
from attacks.lamp.language_model import LanguageModel
from attacks.lamp.moves import draw_move
from fedsim import AttackContext, InputError, Training
from fedsim.attack.local_run import LocalRun
from fedsim.data.records import Entity, Record
from tests.helpers import RECORDS, TINY, attack, capture, model_plan, observe

CPU = torch.device("cpu")
TEXTS = ["the doctor saw the patient", "patient the the saw doctor", "yes"]


def test_every_move_is_a_new_order_of_the_same_tokens():
    rng = random.Random(0)
    orders = [draw_move(6, rng) for _ in range(300)]
    assert all(sorted(order) == list(range(6)) != list(order) for order in orders)
    assert {(1, 0, 2, 3, 4, 5), (3, 4, 5, 0, 1, 2), (0, 3, 4, 1, 2, 5)} <= set(orders)
    assert draw_move(1, rng) == (0,)


def test_a_causal_prior_equals_transformers_own_loss():
    name = "distilbert/distilgpt2"
    prior = LanguageModel(name, CPU, passes=8)
    model = LanguageModel(name, CPU, passes=8, packed=False).model
    rows = [
        torch.tensor([[prior.tokenizer.bos_token_id, *prior.tokenizer(text).input_ids]]) for text in TEXTS
    ]
    values = prior.cross_entropies(TEXTS)
    assert values == pytest.approx([float(model(ids, labels=ids).loss) for ids in rows], rel=1e-4)
    assert values[0] < values[1]


def test_a_masked_prior_equals_hiding_one_token_at_a_time():
    prior, model = LanguageModel(TINY, CPU, passes=8), transformers.AutoModelForMaskedLM.from_pretrained(TINY)

    @torch.no_grad()
    def plain(text):
        ids, losses = torch.tensor(prior.tokenizer(text).input_ids), []
        for place in range(1, len(ids) - 1):
            hidden = ids.clone()
            hidden[place] = prior.tokenizer.mask_token_id
            losses.append(-float(model(hidden[None]).logits[0, place].log_softmax(-1)[ids[place]]))
        return sum(losses) / len(losses)

    assert prior.cross_entropies(TEXTS) == pytest.approx([plain(text) for text in TEXTS], rel=1e-4)


def test_the_shortcuts_change_nothing(tmp_path):
    observation = observe(capture(tmp_path, RECORDS[:2], task="ner"))
    options = {"steps": 12, "init_draws": 5, "moves_every": 4, "move_candidates": 12, "language_model": TINY}
    fast, plain = (kind(**options).reconstruct(observation, AttackContext()) for kind in (Lamp, BaselineLamp))
    without_moves = Lamp(**{**options, "move_candidates": 0}).reconstruct(observation, AttackContext())
    assert fast.ids == plain.ids != without_moves.ids


def test_chinese_is_attacked_with_a_masked_prior(tmp_path):
    local_run = LocalRun(tmp_path, model_plan("ner", language="zh"))
    # The few Chinese characters that the tiny model knows.
    local_run.capture(
        "a", [Record("王明不在北京", None, (Entity(0, 2, "name"),))], Training(batch_size=1, dropout=0)
    )
    row = attack(local_run.folder, "lamp", steps=100, init_draws=5, move_candidates=10, language_model=TINY)
    assert row["rouge1"] >= 60
    assert " " not in row["texts"][0]


def test_an_unknown_language_model_is_refused_before_any_work(tmp_path):
    with pytest.raises(InputError, match="no model folder"):
        Lamp(language_model=str(tmp_path / "absent")).prepare("en")
