import gc
import os
import runpy
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest

# Importing fedsim turns Flower's telemetry off, so it comes before any test imports Flower.
from fedsim.runtime import fork_server

os.environ["FLWR_HOME"] = tempfile.mkdtemp(prefix="fedsim-tests-")
os.environ["FEDSIM_CACHE"] = os.environ["FLWR_HOME"]
# Tests run side by side.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
# oneDNN compiles a kernel for each shape of a product, and by default keeps fewer than the tests use.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "16384")
os.environ.setdefault("LRU_CACHE_CAPACITY", "16384")
# For the workers and what they start. By default glibc maps each large tensor anew, a page at a time.
_MALLOC = {
    "hugetlb": 1,
    "mmap_threshold": 1 << 30,
    "trim_threshold": 1 << 30,
    "top_pad": 64 << 20,
    "arena_max": 1,
    "tcache_count": 1000,
}
os.environ.setdefault("GLIBC_TUNABLES", ":".join(f"glibc.malloc.{key}={_MALLOC[key]}" for key in _MALLOC))
pytest.register_assert_rewrite("tests.helpers", "tests.experiments.running")

# The folders of tests. `*` stands for the others.
_SLOWEST_FIRST = (
    "runtime",
    "experiments",
    "strategies",
    "study",
    "workflow",
    "attacks",
    "defenses",
    "*",
    "data",
)
# The folders and files of tests whose reports have their plots.
_DRAWING = {"report", "test_study.py", "test_studies.py", "test_language_models.py"}
_STARTUP = Path(__file__).with_name("startup")
runpy.run_path(str(_STARTUP / "sitecustomize.py"))
# fedsim hands sys.path on to the processes that it starts. First, since Debian has a sitecustomize too.
sys.path.insert(0, str(_STARTUP))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(_STARTUP)]))


def pytest_collection_finish():
    """Or each full collection, as after an attack, would walk all that has been imported."""
    gc.freeze()


def pytest_collection_modifyitems(items):
    """Slow files go first and the quickest last, so that no worker is left alone with a long one."""
    rank = {name: place for place, name in enumerate(_SLOWEST_FIRST)}
    items.sort(key=lambda item: rank.get(item.path.parent.name, rank["*"]))


@pytest.fixture(scope="module", autouse=True)
def _report_plots(request):
    """A report's plots take longer than many a run, so they are blank in the other files."""
    if _DRAWING & {request.path.parent.name, request.path.name}:
        yield
        return
    with mock.patch("fedsim.report.page.draw", lambda plot, kind: b"<svg/>"):
        yield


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


@pytest.fixture(scope="session")
def _fork_server():
    # Or each of Flower's processes, one for every message, would import them.
    shared = {"FEDSIM_TESTS_PRELOAD": "opacus dp_accounting"}
    with mock.patch.object(fork_server, "_running", None), mock.patch.dict(os.environ, shared):
        fork_server.start()
        server = fork_server._running
    yield server
    server.close()


@pytest.fixture
def warm_forks(_fork_server, monkeypatch):
    """The test's runs share one fork server with other tests. Returns the command that stands for Python."""
    monkeypatch.setattr(fork_server, "_running", _fork_server)
    monkeypatch.setattr(fork_server, "stop", lambda: None)
    return _fork_server.python
