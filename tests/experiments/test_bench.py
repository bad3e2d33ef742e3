import json

from experiments import bench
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
