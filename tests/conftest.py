import gc
import os
import runpy
import sys
import tempfile
from pathlib import Path

import pytest

# Importing fedsim turns Flower's telemetry off, so it comes before any test imports Flower.
import fedsim  # noqa: F401

os.environ["FLWR_HOME"] = tempfile.mkdtemp(prefix="fedsim-tests-")
os.environ["FEDSIM_CACHE"] = os.environ["FLWR_HOME"]
# Tests run side by side.
os.environ.setdefault("OMP_NUM_THREADS", "1")
pytest.register_assert_rewrite("tests.helpers", "tests.experiments.running")

_STARTUP = Path(__file__).with_name("startup")
runpy.run_path(str(_STARTUP / "sitecustomize.py"))
# fedsim hands sys.path on to the processes that it starts.
sys.path.append(str(_STARTUP))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(_STARTUP)]))


def pytest_collection_finish():
    """Or each full collection, as after an attack, would walk all that has been imported."""
    gc.freeze()


def pytest_collection_modifyitems(items):
    """The files that start processes go first, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: {"runtime": 0, "experiments": 1}.get(item.path.parent.name, 2))


@pytest.fixture
def in_process(monkeypatch):
    """Studies train on the in-process grid. Returns the names of the run folders that they have trained."""
    from tests.grid import InProcess

    trained = []

    class Counting(InProcess):
        def train(self, folder, config, watch):
            trained.append(folder.path.name)
            super().train(folder, config, watch)

    monkeypatch.setattr("fedsim.study.runs.Runtime", lambda keep_warm: Counting())
    return trained
