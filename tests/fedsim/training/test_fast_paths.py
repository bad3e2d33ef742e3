"""Each fast path of training and evaluation against the plain one."""

import pytest
import torch

from fedsim import Training
from fedsim.data.encoding import encode
from fedsim.models.hub import load_tokenizer
from fedsim.training import evaluation, onednn
from fedsim.training.batches import Batch
from fedsim.training.local import make_optimizer, train_locally
from tests.helpers import LABELS, RECORDS, TINY, entries, model_plan


def encoded():
    return encode(RECORDS, load_tokenizer(TINY), task="ner", labels=LABELS["ner"], max_length=32)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize("tunings", [[], ["lora"]], ids=str)
def test_onednn_gives_the_plain_gradient_and_leaves_the_model_as_it_was(monkeypatch, tunings):
    model, calls = model_plan("ner").model_copy(update={"tunings": tuple(entries(tunings))}).build(), []
    batches, forward = [Batch.of(encoded(), model)], onednn._forward
    monkeypatch.setattr(onednn, "_SMALLEST_LAYER", 0)
    monkeypatch.setattr(onednn, "_forward", lambda *given: calls.append(1) or forward(*given))
    monkeypatch.setattr(onednn, "_is_faster_here", lambda: False)
    plain = train_locally(model, batches, Training(), 0)
    assert not calls
    monkeypatch.setattr(onednn, "_is_faster_here", lambda: True)
    torch.testing.assert_close(train_locally(model, batches, Training(), 0), plain)
    assert calls
    assert not any("forward" in vars(layer) for layer in model.modules())


@pytest.mark.parametrize(("name", "kind"), [("adam", torch.optim.Adam), ("adamw", torch.optim.AdamW)])
@pytest.mark.parametrize("transposed", ["nothing", "gradient", "weights"])
def test_a_fused_step_equals_the_plain_one_in_any_layout(name, kind, transposed):
    def laid_out(what):
        values = torch.randn(5, 7, generator=generator)
        return values.T.contiguous().T if what == transposed else values

    generator = torch.Generator().manual_seed(0)
    ours = laid_out("weights")
    plain = ours.clone()
    optimizers = make_optimizer(name, [ours], 0.1), kind([plain], lr=0.1)
    for _ in range(3):
        ours.grad = plain.grad = laid_out("gradient")
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, plain)


def test_a_fused_step_decays_unused_rows_to_the_bit_as_attacks_replay_it():
    training = Training(upload="weights", optimizer="adamw", lr=5e-4)
    rows = torch.randn(100, 37, generator=torch.Generator().manual_seed(0))
    replayed, optimizer = rows.clone(), make_optimizer("adamw", [rows], training.lr)
    for _ in range(5):
        rows.grad = torch.zeros_like(rows)
        optimizer.step()
        replayed.mul_(1 - training.lr * training.decay_rate)
    assert torch.equal(rows, replayed)


def test_evaluation_does_not_depend_on_the_size_of_its_batches(monkeypatch):
    model, tallies = model_plan("ner").build(), []
    for tokens in (1, 25, 1000):
        monkeypatch.setattr(evaluation, "_TOKENS_AT_ONCE", tokens)
        tallies.append(evaluation.evaluate(model, encoded(), "ner", LABELS["ner"]))
    assert tallies[0].overall.expected == 5
    assert tallies[0].overall == tallies[1].overall == tallies[2].overall
