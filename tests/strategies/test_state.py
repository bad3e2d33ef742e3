"""What the server stores so that a run can go on."""

import pytest
import torch

from fedsim.base.files import read_tensors
from fedsim.store.folder import RunFolder
from tests.experiments.running import observations
from tests.grid import InProcessGrid, run_job
from tests.helpers import final_weights


@pytest.mark.parametrize(("captured", "weights"), [([1], set()), ([], {"weights"})])
def test_nothing_is_stored_twice_and_the_last_round_keeps_no_optimiser(tmp_path, captured, weights):
    kinds = {}

    class Looking(InProcessGrid):
        def deliver(self, message):
            for file in RunFolder(tmp_path / "run").server_state(0).parent.glob("*"):
                kinds[file.stem] = {key.partition("/")[0] for key in read_tensors(file)}
            return super().deliver(message)

    job = {"clients": {"a": "builtin:medical"}, "defenses": ["lora"], "split": [96, 2, 2]}
    run_job(tmp_path / "run", Looking, **job, rounds=2, capture={"rounds": captured})
    assert kinds == {"r1": {"step", "exp_avg", "exp_avg_sq", *weights}, "r2": weights}


def test_adam_goes_on_from_the_stored_moments(tmp_path):
    job = {"clients": {"a": "builtin:medical"}, "defenses": ["freeze_embeddings"], "split": [1, 0, 0]}
    run_job(tmp_path / "run", **job, rounds=3, capture={"rounds": [1, 2, 3]}, server={"lr": 0.01})
    seen = [observations(tmp_path / "run", number)["a"] for number in (1, 2, 3)]
    weights = {name: tensor.clone() for name, tensor in seen[0].weights().items()}
    optimizer = torch.optim.Adam(weights.values(), lr=0.01)
    for observation in seen:
        for name, gradient in observation.reply().items():
            weights[name].grad = gradient
        optimizer.step()
    final = final_weights(tmp_path / "run")
    torch.testing.assert_close({name: final[name] for name in weights}, weights)
