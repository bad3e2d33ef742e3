"""`fedsim bench --check`, and through it every task, defense and attack on a pretend GPU."""

import json
import subprocess
import sys

import pytest
import torch
import typer

from attacks.untangle import Untangle
from attacks.untangle.draft import Draft
from experiments import bench
from experiments.bench.check import Check
from fedsim import InputError, Reconstruction, RunError
from fedsim.base.plugins import installed_names, is_shipped
from fedsim.base.tensors import choose_device
from fedsim.cli.exits import run_command
from fedsim.client import participant
from fedsim.data.tasks import tasks
from tests.experiments.gpu_randomness import OwnRandomness
from tests.pretend_gpu import pretend_gpu

WITHOUT_FLOWER = """
import sys
sys.modules["flwr"] = sys.modules["ray"] = None
from fedsim.cli.main import main
main()
"""


@pytest.fixture
def gpu():
    with pretend_gpu():
        yield torch.device("cuda")
    participant._shared_model.cache_clear()


def only(monkeypatch, work):
    compare = Check._compare
    monkeypatch.setattr(
        Check, "_compare", lambda self, name, *rest: name == work and compare(self, name, *rest)
    )
    rows = Check.rows
    monkeypatch.setattr(Check, "rows", lambda self: filter(None, rows(self)))


def test_nothing_is_made_on_the_wrong_device(tmp_path, gpu):
    assert [
        (row.work, row.difference, row.remark) for row in Check("cuda", tmp_path).rows() if row.failed
    ] == []


def test_it_needs_no_flower_no_ray_and_no_hub(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "empty"))
    command = [sys.executable, "-c", WITHOUT_FLOWER, "bench", "--check", "--out", tmp_path / "out.json"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "| Attack untangle, after three steps of AdamW " in done.stdout
    expected = {f"Task {name}" for name in tasks()} | {
        f"{kind.title()} {name}"
        for kind in ("attack", "defense")
        for name in installed_names(kind)
        if is_shipped(kind, name)
    }
    rows = json.loads((tmp_path / "out.json").read_text())["checks"]
    assert expected <= {row["work"].removesuffix(", gpt2") for row in rows}


def test_a_tensor_on_the_wrong_device_fails_the_check(monkeypatch, gpu, capsys):
    only(monkeypatch, "Attack untangle, under dropout")
    monkeypatch.setattr(Draft, "same_record", lambda self: torch.eye(self.size))
    with pytest.raises(RunError, match="1 of 1 checks failed"):
        bench.main({}, None, check=True)
    assert "two devices" in " ".join(capsys.readouterr().out.split())


def test_a_device_that_computes_wrongly_fails_the_check(monkeypatch, gpu):
    only(monkeypatch, "Task ner")
    gelu = torch.nn.functional.gelu
    monkeypatch.setattr(torch.nn.functional, "gelu", lambda rows: gelu(rows) * (1.01 if rows.is_cuda else 1))
    with pytest.raises(RunError, match="starting with: Task ner"):
        bench.main({}, None, check=True)


def test_random_work_that_differs_by_chance_is_tried_again(tmp_path, monkeypatch, gpu):
    def search(self, observation, context):
        return Reconstruction(texts=[str(int(torch.randint(2, (), device=context.device)))])

    only(monkeypatch, "Attack untangle")
    monkeypatch.setattr(Untangle, "reconstruct", search)
    check, rows = Check("cuda", tmp_path), []
    for seed in range(3):
        with OwnRandomness(seed):
            rows += check.rows()
    assert not any(row.failed for row in rows)
    assert any("seeds" in row.remark for row in rows)


def test_a_search_that_differs_on_every_seed_fails_the_check(monkeypatch, gpu):
    monkeypatch.setattr(bench.check, "_TEXT", bench.check._TEXT._replace(seeds=2))
    only(monkeypatch, "Attack untangle")
    monkeypatch.setattr(
        Untangle, "reconstruct", lambda self, _, context: Reconstruction(texts=[context.device.type])
    )
    with pytest.raises(RunError, match="starting with: Attack untangle"):
        bench.main({}, None, check=True)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda there: there + torch.ones(3),
        lambda there: torch.ones(3)[there.long()],
        lambda there: torch.zeros(()).add_(there.sum()),
        lambda there: torch.cat([there[:1].clone(), there.cpu()]),
        lambda there: there.numpy(),
        lambda there: torch.randn(3, generator=torch.Generator(), device=there.device),
        lambda there: torch.autograd.grad(there.requires_grad_().sum(), there)[0] + torch.ones(3),
    ],
)
def test_the_pretend_gpu_refuses_what_a_real_one_does(gpu, mistake):
    there = torch.ones(3, device=gpu)
    assert (there * torch.tensor(2.0))[torch.arange(2)].cpu().tolist() == [2, 2]
    with pytest.raises((RuntimeError, TypeError), match=r"device|cuda"):
        mistake(there)


def test_choosing_a_gpu_turns_tf32_off(gpu):
    torch.set_float32_matmul_precision("high")
    choose_device("cuda")
    assert torch.get_float32_matmul_precision() == "highest"


def test_it_takes_no_model():
    with pytest.raises(InputError, match="Leave out `model`"):
        bench.main({"model": "random"}, None, check=True)


def test_a_command_that_runs_out_of_memory_says_what_to_lower(monkeypatch, capsys):
    app = typer.Typer()

    @app.command()
    def work():
        raise torch.OutOfMemoryError

    monkeypatch.setattr(sys, "argv", ["fedsim"])
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr(sys, "unraisablehook", sys.unraisablehook)
    with pytest.raises(SystemExit, match="1"):
        run_command(app)
    assert "Lower batch_size" in "".join(capsys.readouterr())
