import os
import tempfile

import pytest

# Importing fedsim turns Flower's telemetry off, so it comes before any test imports Flower.
import fedsim  # noqa: F401

os.environ["FLWR_HOME"] = tempfile.mkdtemp(prefix="fedsim-tests-")
os.environ["FEDSIM_CACHE"] = os.environ["FLWR_HOME"]
# Tests run side by side.
os.environ.setdefault("OMP_NUM_THREADS", "1")
pytest.register_assert_rewrite("tests.helpers", "tests.experiments.running")


def pytest_collection_modifyitems(items):
    """The longest files go first, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: (item.path.stem != "test_survival", item.path.parent.name != "experiments"))
