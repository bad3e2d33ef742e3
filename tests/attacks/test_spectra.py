import pytest
import torch

from attacks._engine.spectra import eigh, gram_eigh
from attacks._tensor.moments import row_span
from attacks.confirm.whitening import _flattened
from attacks.untangle.anchors.equation import whitener


def low_rank(rows, singular_values, width=24):
    generator = torch.Generator().manual_seed(0)
    left, right = (
        torch.linalg.qr(torch.randn(side, len(singular_values), generator=generator).double()).Q
        for side in (rows, width)
    )
    return ((left * torch.tensor(singular_values)) @ right.T).float(), right.float()


@pytest.mark.parametrize("rows", [5, 10_000])
def test_a_faint_direction_of_a_low_rank_matrix_is_kept(rows):
    matrix, directions = low_rank(rows, [1e-5, 1e-2, 1.0])
    values, vectors = gram_eigh(matrix)
    assert values.dtype == vectors.dtype == torch.float32
    assert values[-3:].sqrt().tolist() == pytest.approx([1e-5, 1e-2, 1.0], rel=1e-2)
    assert 0 <= values.min() <= values[-4] < 1e-14
    assert (vectors[:, -3:] * directions).sum(0).abs().min() > 0.999


@pytest.mark.parametrize("rows", [0, 3])
def test_a_batch_of_zeros_has_a_spectrum_of_zeros(rows):
    values, vectors = gram_eigh(torch.zeros(2, rows, 4))
    assert torch.equal(values, torch.zeros(2, 4))
    assert torch.allclose(vectors @ vectors.mT, torch.eye(4))


def test_negative_eigenvalues_keep_their_sign():
    assert eigh(torch.tensor([[0.0, 2.0], [2.0, 0.0]])).values.tolist() == pytest.approx([-2, 2])


@pytest.mark.parametrize(
    "use",
    [lambda each: _flattened(each, 0.1), lambda each: whitener(each[None]), lambda each: row_span(each, 2)],
)
def test_float32_callers_are_solved_in_float64(use, monkeypatch):
    solve, seen = torch.linalg.eigh, []
    monkeypatch.setattr(torch.linalg, "eigh", lambda matrix: seen.append(matrix.dtype) or solve(matrix))
    result = use(low_rank(40, [0.5, 1.0])[0])
    assert seen == [torch.float64]
    assert result.dtype == torch.float32
    assert result.isfinite().all()
