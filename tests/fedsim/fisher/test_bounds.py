"""The bounds, each fast path against an exact Jacobian."""

import copy

import pytest
import torch
import transformers
from scipy.optimize import least_squares

from attacks._tensor.network import Problem
from defenses.clip import Clip
from defenses.noise import Noise
from defenses.prune import Prune
from fedsim import InputError, Training
from fedsim.data.encoding import Encoded
from fedsim.fisher.bounds import bayes_bound, cramer_rao, fisher_information, jacobian, trace_bound
from fedsim.fisher.probes import Linearised, draw_probe, text_mask
from fedsim.fisher.update import as_sent, fisher_trace, mean_gradient
from fedsim.training.batches import Batch
from fedsim.training.local import train_locally
from fedsim.workflow.audit import AttackSettings, attack_stored
from tests.helpers import RECORDS, capture, entries


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors.values()])


@pytest.fixture(scope="module")
def micro():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.BertConfig(vocab_size=12, max_position_embeddings=8, initializer_range=0.5, **sizes)
    model = (
        transformers.AutoModelForSequenceClassification.from_config(config, attn_implementation="eager")
        .double()
        .eval()
    )
    # Every token of the text occurs once, so moving its row of the table moves just that word vector.
    records = [
        Encoded([1, 3, 4, 5, 2], [0], []),
        Encoded([1, 6, 7, 2], [1], []),
        Encoded([1, 8, 9, 2], [0], []),
    ]
    return model, [Batch.of(records[:2], model), Batch.of(records[2:], model)]


def moved(model, batches, probes, step):
    model = copy.deepcopy(model)
    for batch, probe in zip(batches, probes, strict=True):
        model.get_input_embeddings().weight.data[batch.ids[text_mask(batch)]] += (
            step * probe[text_mask(batch)]
        )
    return model


def test_probes_estimate_the_exact_jacobians_rows(micro):
    model, (batch, _) = micro
    columns = []
    for place in text_mask(batch)[..., None].expand(-1, -1, 8).nonzero():
        unit = torch.zeros(2, 5, 8).double().index_put_(tuple(place), torch.ones(()).double())
        ends = [
            flat(train_locally(moved(model, [batch], [unit], step), [batch], Training(dropout=0), 0))
            for step in (1e-5, -1e-5)
        ]
        columns.append((ends[0] - ends[1]) / 2e-5)
    exact, generator = torch.stack(columns, 1), torch.Generator().manual_seed(0)
    estimate = flat(
        Linearised(model, batch).sensitivities(draw_probe(model, batch, generator) for _ in range(1000))
    )
    assert float(estimate.sum()) == pytest.approx(float(exact.square().sum()), rel=0.1)
    torch.testing.assert_close(estimate, exact.square().sum(1), rtol=0.25, atol=1e-9)
    with pytest.raises(InputError, match="singular"):
        cramer_rao(fisher_information(exact, 0.01))


def clip_each(model, batch, generator):
    for row in range(len(batch)):
        grads = torch.autograd.grad(batch[row : row + 1].loss(model), list(model.parameters()))
        factor = min(1, 0.01 / float(torch.cat([each.flatten() for each in grads]).norm())) / 2
        for tensor, grad in zip(model.parameters(), grads, strict=True):
            tensor.grad = factor * grad + (0 if tensor.grad is None else tensor.grad)


@pytest.mark.parametrize(
    ("settings", "defense"),
    [
        ({"steps": 2, "lr": 0.3}, None),
        ({"steps": 2, "lr": 0.3, "upload": "weights"}, Clip(max_norm=0.01)),
        ({"dropout": 0.3}, None),
        ({"gradient": clip_each, "published": {"max_grad_norm": 0.01}}, None),
        ({}, Prune(ratio=0.8, method="magnitude")),
    ],
    ids=["local steps", "clipped weights", "dropout", "clipped records", "pruning"],
)
def test_a_rounds_jacobian_is_that_of_the_real_training(micro, settings, defense):
    from fedsim.base.seeds import derive_seed

    training = Training(**{"dropout": 0, "batch_size": 2, **settings})
    model, batches = micro[0], micro[1][: training.steps]
    generator = torch.Generator().manual_seed(3)
    if "published" in settings:
        rows = [draw_probe(model, batches[0][row : row + 1], generator)[0] for row in range(2)]
        probes = [torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)]
    else:
        probes = [draw_probe(model, batch, generator) for batch in batches]

    def sent(step):
        changed = moved(model, batches, probes, step)
        start = copy.deepcopy(dict(changed.named_parameters()))
        update = train_locally(changed, batches, training, 0)
        update = (
            {name: update[name] - start[name].data for name in update}
            if training.upload == "weights"
            else update
        )
        return flat(
            defense.protect({name: each.float() for name, each in update.items()}, None)
            if isinstance(defense, Prune)
            else defense.protect(update, None)
            if defense
            else update
        ).double()

    gradient = mean_gradient(model, batches, training, generator.manual_seed(3), derive_seed(0, "dropout"))
    gradient = (
        gradient.replace(update={name: each.float() for name, each in gradient.update.items()})
        if isinstance(defense, Prune)
        else gradient
    )
    change = flat(as_sent(gradient, [("it", defense)] * bool(defense), None, 0).change)
    plain = (sent(1e-4) - sent(-1e-4)) / 2e-4
    assert (change - plain).norm() < 0.01 * plain.norm()


def test_noise_and_pruning_scale_the_trace_as_predicted(micro):
    gradient = mean_gradient(micro[0], micro[1][:1], Training(dropout=0), torch.Generator().manual_seed(0), 0)

    def trace(*defenses, seed=0):
        return fisher_trace(as_sent(gradient, [("it", each) for each in defenses], None, seed), 0.0)

    assert trace() == float("inf")
    assert trace(Noise(sigma=0.1)) == pytest.approx(4 * trace(Noise(sigma=0.2)))
    pruned = [trace(Prune(ratio=0.75), Noise(sigma=0.1), seed=seed) for seed in range(100)]
    assert sum(pruned) / 100 == pytest.approx(trace(Noise(sigma=0.1)) / 4, rel=0.1)


def test_least_squares_from_the_truth_reaches_the_exact_bound():
    problem, generator = Problem.random("tanh", 1000, 8, 2, seed=0, bias=0), torch.Generator().manual_seed(0)
    information = fisher_information(jacobian(problem.gradient, problem.inputs), 0.01)
    squares = []
    for _ in range(100):
        seen = problem.gradient(problem.inputs) + 0.01 * torch.randn(1000, generator=generator)
        fit = least_squares(
            lambda x, seen=seen: problem.gradient(torch.tensor(x).view(2, 8)) - seen, problem.inputs.flatten()
        )
        squares.append(float((torch.tensor(fit.x) - problem.inputs.flatten()).square().sum()))
    exact, trace = cramer_rao(information), float(information.trace())
    assert (sum(squares) / 100) ** 0.5 == pytest.approx(exact**0.5, rel=0.1)
    assert bayes_bound(16, trace, 1 / 8) < trace_bound(16, trace) < exact


def test_what_is_too_large_or_noiseless_gets_a_clear_error():
    with pytest.raises(InputError, match="too large"):
        jacobian(lambda x: x.sum().expand(1 << 20), torch.zeros(1000))
    with pytest.raises(InputError, match="noise above zero"):
        fisher_information(torch.eye(2), 0)


def bounded(path, defenses, **training):
    folder = capture(path, RECORDS[:2], defenses=defenses, **training)
    settings = AttackSettings(bounds={"probes": 2}, control=False)
    return attack_stored(folder.path, entries(["untangle"]), settings, False).as_data()["attacks"][0]


def test_a_run_reports_the_bound_beside_the_error(tmp_path, capsys):
    bare, weak, strong = (
        bounded(tmp_path / str(sigma), [{"name": "noise", "sigma": sigma}] * (sigma > 0))
        for sigma in (0, 1, 10)
    )
    assert (bare["embedding_error"], bare["bound"]["assumed_noise"], weak["bound"]["assumed_noise"]) == (
        0,
        1e-4,
        0,
    )
    assert strong["bound"]["trace_bound"] == pytest.approx(10 * weak["bound"]["trace_bound"])
    assert strong["embedding_error"] > 0.5 * strong["bound"]["bayes_bound"] > 0
    assert "sensitivity score" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("defense", "status"),
    [("dp_sgd", "ok"), ("optimal_dp_sgd", "ok"), ("optimal_prune", "ok"), ("quantize", "not_applicable")],
)
def test_a_defense_is_covered_or_named(tmp_path, defense, status):
    assert bounded(tmp_path, [defense])["bound"]["status"] == status
