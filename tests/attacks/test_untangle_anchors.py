"""Reading records off the first layer's attention, against the truth or a plain computation."""

import random

import numpy as np
import pytest
import torch

from attacks.untangle.anchors.equation import fitted
from attacks.untangle.anchors.finding import find_anchors
from attacks.untangle.anchors.grouping import grouped
from attacks.untangle.anchors.ordering import _linearised, ordered
from attacks.untangle.anchors.proof import errors, proves
from attacks.untangle.anchors.sweeps import _LIKELIHOOD_WEIGHT, _evidence, _Moments
from attacks.untangle.placement import embedding_rows
from fedsim.base.seeds import seeded
from fedsim.data.records import Record
from tests.attacks.test_untangle_stages import SPECIAL, Stages
from tests.fedsim.models.untrained import untrained
from tests.helpers import RECORDS, attack, capture, observe

RARE = """river window garden doctor market winter silver engine forest letter castle coffee island
bridge summer table school music paper water horse train night money house field stone light plant glass"""
COMMON = "the of and in was to"


def templated(count, common):
    """Common words in any order, among three that no other record has."""
    rng, rare = random.Random(0), RARE.split()
    texts = [
        rng.choices(COMMON.split(), k=common) + rare[3 * index : 3 * index + 3] for index in range(count)
    ]
    return [Record(" ".join(rng.sample(text, len(text))), "legal") for text in texts]


class Case:
    def __init__(self, path, records, **settings):
        stages = Stages(path, records, **settings)
        self.placement, tables = stages.placement, embedding_rows(stages.gradients, stages.vocabulary)
        self.equation, self.anchors = find_anchors(
            stages.gradients, tables, stages.placement, stages.truth, SPECIAL
        )
        self.records = [stages.placement.rows_of(torch.tensor(ids)) for ids in stages.records]


@pytest.fixture(autouse=True)
def quiet_and_seeded():
    with seeded(0):
        yield


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    with seeded(0):
        return Case(tmp_path_factory.mktemp("run"), RECORDS)


def test_an_anchors_gradient_follows_from_its_own_record_alone(case):
    for rows, other in zip(case.records, case.records[1:], strict=False):
        anchors = case.anchors.within(rows)
        assert errors(case.equation, anchors, rows).median() < 1e-4
        assert errors(case.equation, anchors, other).min() > 0.1


def test_no_neighbour_of_a_true_record_is_proven(case):
    for rows in case.records:
        assert proves(case.equation, case.anchors, rows)
        ids, words = rows.tolist(), range(1, len(rows) - 1)
        changed = [[*ids[:at], *ids[at + 1 :]] for at in words] + [
            [*ids[: at + 1], *ids[at:]] for at in words
        ]
        changed += [[*ids[:at], ids[at + 1], ids[at], *ids[at + 2 :]] for at in words[:-1]]
        changed += [[*ids[:at], int(other[2]), *ids[at + 1 :]] for at in words for other in case.records]
        wrong = [torch.tensor(each) for each in changed if each != ids]
        assert not any(proves(case.equation, case.anchors, each) for each in wrong)


def test_a_token_that_attention_ignores_proves_nothing(tmp_path):
    sharp = untrained(tmp_path / "model", "bert", 128, initializer_range=0.25)
    case = Case(tmp_path / "run", templated(6, 8), model=sharp)
    stranger, unnoticed = case.anchors.rows[-1], []
    for rows in case.records:
        for place in (rows != stranger).nonzero()[1:-1]:
            wrong = rows.index_put((place,), stranger)
            if len((anchors := case.anchors.within(wrong)).rows):
                unnoticed += [wrong] * bool(errors(case.equation, anchors, wrong).min() < 1e-4)
    assert unnoticed
    assert not any(proves(case.equation, case.anchors, wrong) for wrong in unnoticed)


def test_an_anchor_that_attends_to_nothing_proves_nothing(case):
    silent = case.anchors._replace(query_grads=torch.zeros_like(case.anchors.query_grads))
    assert not proves(case.equation, silent, case.records[0])


def plain_prediction(odds, products, keys):
    attention = odds / odds.sum(2, keepdim=True)
    return (attention * (products - (attention * products).sum(2, keepdim=True))) @ keys


def test_the_evidence_on_a_key_is_that_of_predicting_again_with_it(case):
    rows, anchors = case.records[1], case.anchors
    keys = case.equation.keys(rows, torch.arange(len(rows)))
    odds, products = case.equation.odds(anchors, keys), anchors.output_grads @ keys.values.mT

    def left(index):
        prediction = plain_prediction(odds[..., index], products[..., index], keys.whitened[:, index])
        return prediction, (anchors.query_grads - prediction).square().sum(2).log().sum(0)

    present, tried = [0, 1, 2, 3], [4, 5, 6]
    total = odds[..., present].sum(2, keepdim=True)
    attention = odds[..., present] / total
    product = (attention * products[..., present]).sum(2, keepdim=True)
    without = _Moments(total, product, attention @ keys.whitened[:, present], left(present)[0])
    fast = _evidence(
        anchors, without, keys.select(torch.tensor(tried)), odds[..., tried], products[..., tried]
    )
    plain = torch.stack([left(present)[1] - left([*present, each])[1] for each in tried], 1)
    torch.testing.assert_close(fast, plain * _LIKELIHOOD_WEIGHT * keys.plain.shape[2], atol=0.02, rtol=1e-3)


def test_the_normal_equations_are_those_of_the_jacobian(case):
    rows = case.records[1]
    anchors = case.anchors.within(rows)
    keys = case.equation.keys(rows, torch.arange(len(rows)))
    odds, posterior = case.equation.odds(anchors, keys), torch.rand(len(rows)) + 0.1
    grads, prediction = fitted(
        anchors, odds * posterior / (odds * posterior).sum(2, keepdim=True), keys, 1e-3
    )
    jacobian = torch.autograd.functional.jacobian(
        lambda each: plain_prediction(odds * each, grads @ keys.values.mT, keys.whitened),
        posterior,
        vectorize=True,
    )
    residual = anchors.query_grads - prediction
    left, sizes = (each.square().sum(2, keepdim=True) for each in (residual, anchors.query_grads))
    weights = (3 * (left + 0.1 * left.mean(0) * sizes / sizes.mean(0)) / residual.shape[2] + 1e-7).rsqrt()
    columns = (jacobian * weights[..., None]).flatten(0, 2)
    precision, rhs = _linearised(anchors, keys, odds, posterior)
    torch.testing.assert_close(precision, columns.T @ columns, atol=1e-3 * precision.max(), rtol=1e-3)
    torch.testing.assert_close(
        rhs, columns.T @ (residual * weights).flatten(), atol=1e-3 * rhs.max(), rtol=1e-3
    )


@pytest.mark.parametrize("seed", range(3))
def test_grouping_finds_planted_records_and_keeps_a_position_to_one_anchor(seed):
    rng = np.random.default_rng(seed)
    owners, positions = np.repeat(np.arange(6), 10), np.tile(np.arange(10), 6)
    noise = rng.normal(size=(60, 60))
    groups = grouped(np.where(owners[:, None] == owners, 2, -2) + noise + noise.T, positions, 6)
    assert ((groups[:, None] == groups) == (owners[:, None] == owners)).all()
    crowded = grouped(np.full((60, 60), 5.0), positions, 2)
    assert len(set(zip(crowded, positions, strict=True))) == 60


def test_shuffled_tokens_are_put_in_order(tmp_path):
    case = Case(tmp_path, templated(6, 5))
    every = torch.arange(len(case.placement.tokens))
    all_keys = case.equation.keys(every, torch.full_like(every, 3))
    for rows in case.records:
        anchors, places = case.anchors.within(rows), torch.arange(len(rows))
        anchors = anchors.select((errors(case.equation, anchors, rows) < 1e-3).nonzero()[:, 0])
        free = places[1:-1][~torch.isin(places[1:-1], anchors.positions)]
        beliefs = torch.zeros_like(case.placement.probs)
        beliefs[rows.index_put((free,), rows[free.roll(1)]), places] = 1
        found = ordered(case.equation, anchors, beliefs, case.placement, SPECIAL, all_keys)
        assert found.argmax(0)[: len(rows)].tolist() == rows.tolist()


def test_records_are_certified_beyond_the_models_width(tmp_path):
    folder = capture(tmp_path, templated(10, 9))
    row = attack(folder, "untangle")
    assert row["tokens"] > observe(folder).model_config.hidden_size
    truths = [record["truth"] for record in row["records"]]
    certified = [text for text, sure in zip(row["texts"], row["certified"], strict=True) if sure]
    assert len(certified) >= 8
    assert set(certified) <= set(truths)
