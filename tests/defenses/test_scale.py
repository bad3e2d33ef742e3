"""Norms that float32 cannot square."""

import pytest
import torch

from fedsim.base.tensors import total_norm
from tests.helpers import attack, capture, observe


@pytest.mark.parametrize("size", [1e-40, 1e-25, 1.0, 1e25])
def test_a_norm_holds_at_any_size(size):
    tensors = {"matrix": torch.full((3, 5), size), "scalar": torch.tensor(size), "empty": torch.zeros(0, 2)}
    assert total_norm(tensors) / size == pytest.approx(4, rel=1e-4)


def test_the_view_does_not_depend_on_the_clipping_norm(tmp_path):
    ordinary, tiny = (
        capture(tmp_path / str(norm), defenses=[{"name": "clip", "max_norm": norm}]) for norm in (0.1, 1e-22)
    )
    torch.testing.assert_close(observe(tiny).view().update, observe(ordinary).view().update)
    assert attack(tiny, "untangle")["rougeL"] == 100


def test_nor_on_that_of_dp_sgd(tmp_path):
    folder = capture(
        tmp_path, defenses=[{"name": "dp_sgd", "max_grad_norm": 1e-22, "noise_multiplier": 1e-6}]
    )
    assert attack(folder, "token_set")["token_precision"] == 100
