import statistics

import numpy as np
import pytest
import torch

from attacks._tensor.moments import hermite_coefficients, hermite_moment, row_span, tensor_attack
from attacks._tensor.network import ACTIVATIONS, Problem, error_up_to_order
from fedsim import NotApplicable


def recover(problem, by_inner_gradient=False):
    count = len(problem.inputs)
    span = row_span(problem.inner_gradient(), count) if by_inner_gradient else None
    return tensor_attack(problem.weights, problem.gradient(problem.inputs), problem.activation, count, span)


def median_error(activation, width, trials):
    problems = (Problem.random(activation, width, 16, 2, seed) for seed in range(100, 100 + trials))
    odd = activation in ("tanh", "sigmoid")
    return statistics.median(error_up_to_order(each.inputs, recover(each, odd).vectors) for each in problems)


def test_the_error_is_small_and_falls_with_the_root_of_the_width():
    widths = [4000, 16_000, 64_000]
    errors = [median_error("cubic", width, 11) for width in widths]
    assert errors[1] <= 0.16
    assert -0.6 <= np.polyfit(np.log(widths), np.log(errors), 1)[0] <= -0.4


@pytest.mark.parametrize("activation", ["relu", "leaky_relu", "gelu", "elu", "sigmoid", "tanh"])
def test_other_activations(activation):
    assert median_error(activation, 16_000, 5) <= 0.16


def test_a_linear_activation_gives_only_the_weighted_sum():
    problem = Problem.random("linear", 4000, 16, 2, 0)
    found, wanted = recover(problem), (problem.bias - problem.targets) @ problem.inputs
    assert found.kind == "sum"
    torch.testing.assert_close(found.vectors[0], wanted, atol=0.1, rtol=0)


def test_a_quadratic_activation_gives_only_the_span():
    problem = Problem.random("quadratic", 16_000, 16, 2, 0)
    found = recover(problem)
    assert found.kind == "span"
    assert (problem.inputs @ found.vectors.T).norm(dim=1).min() > 0.99


def test_the_coefficients_are_the_known_ones():
    assert hermite_coefficients(ACTIVATIONS["cubic"]) == pytest.approx({2: 2, 3: 6, 4: 0}, abs=1e-6)
    assert hermite_coefficients(ACTIVATIONS["relu"]) == pytest.approx({2: 0.399, 3: 0, 4: -0.399}, abs=1e-3)


@pytest.mark.parametrize("order", [3, 4])
def test_a_moment_along_a_unit_vector_is_the_scalar_polynomials_mean(order):
    generator = torch.Generator().manual_seed(0)
    points, values = (
        torch.randn(50, 3, generator=generator).double(),
        torch.rand(50, generator=generator).double(),
    )
    direction, moment = torch.tensor([2.0, -1.0, 2.0]).double() / 3, hermite_moment(points, values, order)
    for _ in range(order):
        moment = moment @ direction
    torch.testing.assert_close(
        moment, (values * torch.special.hermite_polynomial_he(points @ direction, order)).mean()
    )


@pytest.mark.parametrize(
    ("activation", "batch", "message"),
    [("cubic", 17, "cannot be told apart"), ("tanh", 2, "no second moment")],
)
def test_what_cannot_work_says_why(activation, batch, message):
    with pytest.raises(NotApplicable, match=message):
        recover(Problem.random(activation, 100, 16, batch, 0))
