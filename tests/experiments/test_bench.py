import json

import torch

from attacks._engine.matmul import FixedMatrix
from experiments import bench
from experiments.bench.measurements import operations
from tests.helpers import TINY


def test_it_measures_both_sides_of_every_row(tmp_path):
    lamp = {"steps": 4, "init_draws": 2, "move_candidates": 2, "lm_weight": 0}
    bench.main(
        {"model": TINY, "repeats": 1, "lamp": lamp, "parts": ["steps", "stacks", "attack"]},
        tmp_path / "out.json",
    )
    figures = json.loads((tmp_path / "out.json").read_text())["figures"]
    assert len(figures) == 10
    assert all(figure["baseline"] > 0 and figure["engine"] > 0 for figure in figures)
    assert len(set(figures[-1]["remark"].split(" against "))) == 1


def test_packed_products_and_those_in_place_are_counted():
    rows, matrix, output = torch.ones(5, 600), torch.ones(600, 700), torch.ones(5, 700)
    for work in (
        lambda: FixedMatrix(matrix).times(rows, transposed=False),
        lambda: output.addmm_(rows, matrix),
        lambda: output[None].baddbmm_(rows[None], matrix[None]),
    ):
        assert operations(work) == 2 * 5 * 600 * 700
