import importlib
import os

import pytest

from fedsim.base.telemetry import switch_off_telemetry


@pytest.mark.parametrize(
    ("module", "name", "on", "off"),
    [
        ("flwr.supercore.telemetry", "FLWR_TELEMETRY_ENABLED", "1", "0"),
        ("huggingface_hub.constants", "HF_HUB_DISABLE_TELEMETRY", False, True),
        ("datasets.config", "HF_UPDATE_DOWNLOAD_COUNTS", True, False),
    ],
)
def test_a_library_that_was_imported_first_is_switched_off_too(monkeypatch, module, name, on, off):
    library = importlib.import_module(module)
    monkeypatch.delenv(name)
    monkeypatch.setattr(library, name, on)
    switch_off_telemetry()
    assert getattr(library, name) == off


def test_no_model_is_sent_for_conversion():
    assert os.environ["DISABLE_SAFETENSORS_CONVERSION"] == "1"
