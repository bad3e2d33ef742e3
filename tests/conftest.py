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
