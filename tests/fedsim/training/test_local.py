import copy

import pytest
import torch

from fedsim import Training
from fedsim.data.encoding import Encoded, encode
from fedsim.data.tasks import find_task
from fedsim.models.hub import load_tokenizer
from fedsim.training.batches import Batch, draw_batches
from fedsim.training.evaluation import Counts, Tally, evaluate
from fedsim.training.local import train_locally
from tests.helpers import LABELS, RECORDS, TINY, model_plan

ENCODED = encode(RECORDS, load_tokenizer(TINY), task="ner", labels=LABELS["ner"], max_length=32)


@pytest.fixture
def model():
    return model_plan("ner").build()


def plain_loss(model, batch):
    return model(input_ids=batch.ids, attention_mask=batch.mask, labels=batch.labels).loss


@pytest.mark.parametrize(("optimizer", "kind"), [("sgd", torch.optim.SGD), ("adamw", torch.optim.AdamW)])
@pytest.mark.parametrize("mu", [0, 5.0])
def test_local_steps_equal_a_plain_loop(model, optimizer, kind, mu):
    batches = [Batch.of(ENCODED[:2], model), Batch.of(ENCODED[2:], model)]
    plain, start = copy.deepcopy(model).eval(), copy.deepcopy(model).requires_grad_(False)
    # The same kernel as ours: Adam would blow a difference in rounding up where a gradient is zero.
    stepper = kind(plain.parameters(), lr=0.01, fused=optimizer == "adamw")
    for batch in batches:
        pull = sum(
            (now - then).square().sum()
            for now, then in zip(plain.parameters(), start.parameters(), strict=True)
        )
        stepper.zero_grad()
        (plain_loss(plain, batch) + mu / 2 * pull).backward()
        stepper.step()
    training = Training(upload="weights", steps=2, optimizer=optimizer, dropout=0, proximal_mu=mu)
    torch.testing.assert_close(train_locally(model, batches, training, 0), dict(plain.named_parameters()))


def test_several_steps_upload_the_mean_gradient_along_the_way(model):
    batches, start = [Batch.of(ENCODED[:2], model), Batch.of(ENCODED[2:], model)], copy.deepcopy(model)
    weights = train_locally(copy.deepcopy(model), batches, Training(upload="weights", steps=2, dropout=0), 0)
    gradients = train_locally(model, batches, Training(steps=2, dropout=0), 0)
    for name, tensor in start.named_parameters():
        torch.testing.assert_close(tensor - 2 * 0.01 * gradients[name], weights[name])


def test_dropout_follows_the_seed_and_settings_do_not_linger(model):
    def gradient(seed, **settings):
        return train_locally(model, [Batch.of(ENCODED, model)], Training(**settings), seed)[
            "classifier.weight"
        ]

    first = gradient(0)
    assert not gradient(0, dropout=0.5, frozen=("classifier.*",)).any()
    assert torch.equal(first, gradient(0))
    assert not torch.equal(first, gradient(1))
    assert torch.equal(gradient(0, dropout=0), gradient(1, dropout=0))


def test_an_epoch_sees_each_record_once():
    shuffled = [
        index for number in (1, 2, 3) for index in draw_batches(10, Training(batch_size=3), number, 0)[0]
    ]
    assert len(set(shuffled)) == 9
    whole = draw_batches(10, Training(batch_size=3, steps=4, sampling="epochs"), 2, 0)
    assert sorted(index for batch in whole for index in batch) == list(range(10))
    assert whole != draw_batches(10, Training(batch_size=3, steps=4, sampling="epochs"), 2, 1)


def test_f1_counts_whole_entities(model):
    model.classifier.weight.data.zero_()
    model.classifier.bias.data = torch.tensor([0.0, 0, 0, 1, 0])
    # Every word is called a name of its own: two of the five entities are names of one word.
    tally = evaluate(model, ENCODED, "ner", LABELS["ner"])
    assert tally.overall == Counts(correct=2, predicted=27, expected=5)
    assert (tally.score, tally.trivial(find_task("ner")), Counts().f1) == (12.5, 0, None)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_cuda_gives_the_cpus_gradient(model):
    gpu = copy.deepcopy(model).cuda()
    on_cpu, on_gpu = (
        train_locally(each, [Batch.of(ENCODED, each)], Training(dropout=0), 0) for each in (model, gpu)
    )
    torch.testing.assert_close(on_gpu, on_cpu, check_device=False, atol=1e-4, rtol=1e-3)


def test_always_answering_the_majority_class_scores_the_trivial_baseline():
    model = model_plan().build()
    model.classifier.weight.data.zero_()
    model.classifier.bias.data = torch.tensor([1.0, 0])
    clients = [[Encoded([101, 102], [label], []) for label in own] for own in ([0] * 22, [0, 1, 1])]
    tally = Tally.total(evaluate(model, own, "classification", LABELS["classification"]) for own in clients)
    assert (tally.score, tally.trivial(find_task("classification")), tally.chance) == (92, 92, 92)
    assert tally.macro_f1 == pytest.approx((200 * 23 / 48 + 0) / 2)


def test_the_trivial_baseline_of_several_labels_is_the_best_constant_set():
    truths = [{"a", "b"}, {"a", "b"}, {"a"}, {"c"}]
    by_label = tuple(Counts(0, 0, sum(label in each for each in truths)) for label in "abc")
    best = max(Counts.of([set(guess)] * 4, truths).f1 for guess in ("a", "b", "c", "ab", "ac", "bc", "abc"))
    assert Tally(4, Counts(0, 0, 6), Counts(), by_label).trivial(find_task("multilabel")) == best
