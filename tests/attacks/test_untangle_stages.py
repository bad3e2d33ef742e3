"""untangle's stages one by one, each against the truth or a plain computation."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from attacks.untangle.adam import steps_of, without_adam
from attacks.untangle.certify import certified_records
from attacks.untangle.draft import Draft, SpecialTokens
from attacks.untangle.encoder import Encoder
from attacks.untangle.ends import Ends
from attacks.untangle.evaluation import Evaluation
from attacks.untangle.fit import Fit
from attacks.untangle.gradients import Gradients, row_space
from attacks.untangle.lengths import column_sizes
from attacks.untangle.partition import partition
from attacks.untangle.placement import place
from attacks.untangle.reading import TokenCount, read_spans, sample_activations, token_count
from attacks.untangle.repair import Calibration, repair
from attacks.untangle.shifts import realigned
from attacks.untangle.soft_attention import SoftAttention
from attacks.untangle.vocabulary import find_vocabulary
from fedsim.base.seeds import seeded
from fedsim.data.records import Record
from fedsim.store.truth import read_truth
from tests.helpers import RECORDS, capture, observe

SPECIAL = SpecialTokens(101, 102)
RIDGE = 0.05


@pytest.fixture(autouse=True)
def quiet_and_seeded():
    with seeded(0):
        yield


def draft_of(records):
    slots = [(token, at, owner) for owner, ids in enumerate(records) for at, token in enumerate(ids)]
    tokens, positions, owners = torch.tensor(slots).T
    return Draft(tokens, positions, owners, positions == 0)


class Stages:
    def __init__(self, path, records=RECORDS, **settings):
        folder = capture(path, records, **settings)
        self.observation = observe(folder)
        self.records = [record.ids for record in read_truth(folder, ["a"], 1).records]
        self.truth = draft_of(self.records)
        self.encoder = Encoder(self.observation.model(), 3)
        self.gradients = gradients = Gradients(self.observation.view(), None, self.encoder)
        self.vocabulary = find_vocabulary(gradients, self.encoder, True)
        self.placement = place(gradients, self.encoder, self.vocabulary)
        self.spans = read_spans(
            gradients, self.encoder, lambda: sample_activations(self.encoder, self.placement, SPECIAL)
        )

    def evaluation(self, draft):
        return Evaluation(self.encoder, self.spans, draft)


@pytest.fixture(scope="module")
def stages(tmp_path_factory):
    with seeded(0):
        return Stages(tmp_path_factory.mktemp("run"))


def test_the_flat_encoder_computes_what_the_model_does(stages):
    model, seen = stages.observation.model(), []
    model.bert.encoder.layer[0].intermediate.register_forward_hook(lambda *call: seen.append(call[2][0]))
    for ids in stages.records:
        model(torch.tensor([ids]))
    truth = stages.truth
    flat = stages.encoder.run(truth.tokens, truth.positions, truth.owners)
    torch.testing.assert_close(flat.activations[0], torch.cat(seen), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("defenses", [[], ["freeze_embeddings"]], ids=str)
def test_the_vocabulary_is_the_batchs(tmp_path, defenses):
    stages = Stages(tmp_path, defenses=defenses)
    assert set(stages.vocabulary.tokens.tolist()) == set(stages.truth.tokens.tolist())
    assert stages.vocabulary.longest == max(map(len, stages.records))


def test_a_lone_record_is_placed_exactly_even_under_dropout(tmp_path):
    stages = Stages(tmp_path, [Record("the cat and the dog and the other cat", "legal")], dropout=None)
    positions, rows = stages.placement.exact.T.nonzero().T
    assert stages.placement.tokens[rows].tolist() == stages.records[0]
    assert positions.tolist() == list(range(len(stages.records[0])))


def test_rank_and_lengths_are_read_off_the_gradient(stages):
    total = token_count(stages.spans, stages.encoder, 4).total
    assert total == stages.truth.size
    assert column_sizes(stages.placement, SPECIAL.end, 4, total) == stages.truth.positions.bincount().tolist()


@pytest.mark.parametrize("noise", [0, 1e-3, 1e-1])
def test_the_rank_follows_the_noise(noise):
    signal = torch.randn(60, 7).double() @ torch.randn(7, 200).double()
    assert len(row_space(signal + noise * torch.randn(60, 200), noise).directions) == 7


def test_the_fit_agrees_with_fitting_again(stages):
    span, units = stages.spans[0], stages.evaluation(stages.truth).units[0]
    fit, rest, other = Fit(span, units[1:], RIDGE), units[2:], units[:1]
    assert float(fit.leave_one_out()[0]) == pytest.approx(
        Fit(span, rest, RIDGE).residual - fit.residual, abs=1e-3
    )
    in_place = Fit(span, torch.cat([other, rest]), RIDGE).scores()[:1]
    torch.testing.assert_close(fit.scores_in_place(other, torch.tensor([0])), in_place, atol=1e-3, rtol=0)
    move = 1e-3 * torch.randn_like(units[1:])
    change = Fit(span, units[1:] + move, RIDGE).residual - Fit(span, units[1:] - move, RIDGE).residual
    assert 2 * float((fit.grad() * move).sum()) == pytest.approx(change, rel=0.05, abs=1e-4)


def test_a_token_tried_in_its_own_slot_gets_its_own_score(stages):
    evaluation = stages.evaluation(stages.truth)
    tried = evaluation.scores_of(stages.truth.tokens, torch.arange(stages.truth.size))
    torch.testing.assert_close(tried, evaluation.scores, atol=1e-3, rtol=0)


@pytest.mark.parametrize("seed", range(5))
def test_partition_finds_planted_records(seed):
    rng = np.random.default_rng(seed)
    draft = draft_of([range(length) for length in rng.integers(3, 20, 6)])
    draft = draft.select(torch.from_numpy(rng.permutation(draft.size)))
    noise = rng.normal(0, 0.2, (draft.size, draft.size))
    owners = partition(draft.same_record().numpy() + noise + noise.T, draft.positions.numpy(), sweeps=2)
    assert torch.equal(draft._replace(owners=torch.from_numpy(owners)).same_record(), draft.same_record())


def test_repair_puts_back_a_wrong_token(stages):
    tokens = stages.truth.tokens.clone()
    tokens[2] = tokens[10]
    evaluation = stages.evaluation(stages.truth._replace(tokens=tokens))
    value_match = torch.zeros(len(tokens), len(stages.placement.tokens))
    repaired = repair(evaluation, stages.placement, value_match, SPECIAL, Calibration(), may_grow=True)
    assert repaired.draft.tokens.tolist() == stages.truth.tokens.tolist()


def test_ends_cut_idle_slots_and_close_open_records():
    draft = draft_of([[101, 5, 6, 7, 8, 9, 9, 102], [101, 5, 6, 7]])
    margins = torch.tensor([1, 1, 1, 1, 1, 1, -1, 0, 1, 1, 1, 1.0])
    moved, _ = Ends(102, torch.zeros(8)).move(draft, margins, TokenCount())
    records = [moved.tokens[slots].tolist() for slots in moved.records()]
    assert records == [[101, 5, 6, 7, 8, 9, 102], [101, 5, 6, 7, 102]]


def test_only_true_records_are_certified(stages):
    first, second, third, fourth = stages.records
    assert len(certified_records(stages.evaluation(stages.truth), SPECIAL, [])) == 4
    crossed = draft_of([first[:3] + second[3:], second[:3] + first[3:], third, [*fourth[:-2], SPECIAL.end]])
    certified = certified_records(stages.evaluation(crossed), SPECIAL, [])
    assert [crossed.tokens[slots].tolist() for slots in certified] == [third]


def test_soft_attention_is_the_models_within_records_and_its_gradient_is_plain_backward(stages):
    truth, layer = stages.truth, stages.encoder.layers[0]
    hidden = stages.encoder.embed(truth.tokens, truth.positions).requires_grad_()
    keys, values = layer.keys_and_values(hidden)
    scores = layer.scores(layer.queries(hidden), keys, truth.positions, truth.positions)
    plain = (scores.detach() + truth.same_record().log()).softmax(-1) @ values
    soft, probe = SoftAttention(layer, truth.positions, truth.same_record())(hidden), torch.randn_like(plain)
    torch.testing.assert_close(soft, plain, atol=1e-4, rtol=1e-3)
    grads = [torch.autograd.grad(each, hidden, probe)[0] for each in (soft, plain)]
    torch.testing.assert_close(*grads, atol=1e-4, rtol=1e-3)


def test_a_run_that_stands_one_place_off_is_moved_back(stages):
    first, *rest = stages.records
    draft = draft_of([[*first[:2], rest[0][3], *first[2:]], *rest])
    placement = replace(
        stages.placement,
        **{name: F.pad(getattr(stages.placement, name), (0, 1), value=1e-3) for name in ("probs", "rates")},
    )
    shifted, _ = realigned(stages.evaluation(draft), placement, Calibration(2.0))
    assert [shifted.tokens[slots].tolist() for slots in shifted.records()] == stages.records


def test_one_step_of_adam_gives_the_gradient_back(tmp_path):
    layer = "bert.encoder.layer.0.output.dense"
    true = observe(capture(tmp_path / "plain", RECORDS)).view().update[f"{layer}.weight"].flatten()
    stepped = observe(capture(tmp_path / "adam", RECORDS, upload="weights", optimizer="adamw", lr=1e-3))
    signs, found = stepped.view(), without_adam(stepped, stepped.view(), [[layer]])
    assert F.cosine_similarity(signs.update[f"{layer}.weight"].flatten(), true, dim=0) < 0.7
    assert F.cosine_similarity(found.update[f"{layer}.weight"].flatten(), true, dim=0) > 0.99


@pytest.mark.parametrize(
    "changes",
    [
        {"steps": 2, "batch_size": 2},
        {"defenses": [{"name": "noise", "sigma": 1e-5}]},
        {"defenses": [{"name": "clip", "max_norm": 0.1}]},
        {"defenses": [{"name": "quantize", "bits": 1}]},
    ],
    ids=str,
)
def test_anything_but_one_bare_step_of_adam_is_left_as_it_is(tmp_path, changes):
    stepped = observe(capture(tmp_path, RECORDS, upload="weights", optimizer="adamw", lr=1e-3, **changes))
    assert without_adam(stepped, stepped.view(), [["bert.encoder.layer.0.output.dense"]]) is None


def test_adams_steps_are_told_apart_by_how_far_a_row_moved(tmp_path):
    folder = capture(tmp_path, RECORDS, upload="weights", optimizer="adamw", lr=1e-3, batch_size=1, steps=4)
    records = [set(record.ids) for record in read_truth(folder, ["a"], 1).records]
    tokens = torch.tensor(sorted(set.union(*records)))
    holders = [[token in record for record in records] for token in tokens.tolist()]
    # The earlier the step, the further its rows move.
    expected = [3 - each.index(True) if sum(each) == 1 else -1 for each in holders]
    assert steps_of(observe(folder).view(), tokens).tolist() == expected


def test_near_orthogonality_places_the_tokens_of_several_steps(tmp_path):
    stages = Stages(tmp_path, RECORDS, upload="weights", batch_size=1, steps=4, lr=0.1)
    truth, placement = stages.truth, stages.placement
    lone = truth.tokens.bincount()[truth.tokens] == 1
    assert (
        placement.probs[placement.rows_of(truth.tokens), truth.positions][lone] > 0.5
    ).float().mean() > 0.9


def test_dropouts_masks_give_true_places_without_the_embeddings_gradients(tmp_path):
    stages = Stages(tmp_path, RECORDS[:3], dropout=None, defenses=["freeze_embeddings"])
    known, truth = stages.placement.unmasked, stages.truth
    found = set(zip(stages.placement.tokens[known.rows].tolist(), known.positions.tolist(), strict=True))
    assert found <= set(zip(truth.tokens.tolist(), truth.positions.tolist(), strict=True))
    assert len(found) > truth.size / 2
    assert 0.05 < (known.inputs == 0).float().mean() < 0.15


def test_rows_that_agree_wherever_pruning_left_them_place_a_token(tmp_path):
    stages = Stages(tmp_path, RECORDS[1:2], defenses=[{"name": "prune", "ratio": 0.7}])
    rows, positions = stages.placement.exact.nonzero().T
    assert len(rows) > len(stages.records[0]) / 2
    assert stages.placement.tokens[rows].tolist() == stages.truth.tokens[positions].tolist()


def test_each_word_keeps_its_likeliest_form_and_the_first_of_equals(stages):
    words = torch.randint(7, (len(stages.placement.tokens),))
    mass = torch.randint(3, (len(words), 1)).float()
    placement = replace(stages.placement, words=words, probs=mass, rates=mass)
    plain = torch.where(words[:, None] == words, mass[:, 0], -1).argmax(1) == torch.arange(len(words))
    assert placement.is_likeliest_form().tolist() == plain.tolist()


def test_a_record_of_the_greatest_length_gets_its_end_back_without_growing():
    draft = draft_of([[101, 5, 6, 7, 8]])
    moved, _ = Ends(SPECIAL.end, torch.zeros(5)).move(draft, torch.ones(5), TokenCount())
    assert moved.texts() == [[101, 5, 6, 7, 102]]
