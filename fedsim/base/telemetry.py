"""Keeping libraries from calling home."""

import os
import sys

# Flower, Ray and Hugging Face's libraries report home without these.
NO_TELEMETRY = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    # A head from `ray start` reports once even so, to say that statistics are off.
    "RAY_USAGE_STATS_REPORT_URL": "",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    # Otherwise transformers asks a service to convert each model that lacks a safetensors file.
    "DISABLE_SAFETENSORS_CONVERSION": "1",
}
# The modules that copy a variable into a constant of that name when they are imported, and its value for off.
_READ_AT_IMPORT = {
    "FLWR_TELEMETRY_ENABLED": ("flwr.supercore.telemetry", "0"),
    "HF_HUB_DISABLE_TELEMETRY": ("huggingface_hub.constants", True),
    "HF_UPDATE_DOWNLOAD_COUNTS": ("datasets.config", False),
}


def switch_off_telemetry() -> None:
    """This also reaches libraries that were imported first. A variable that the user has set stays."""
    for name, (module, off) in _READ_AT_IMPORT.items():
        if name not in os.environ and module in sys.modules:
            setattr(sys.modules[module], name, off)
    for name, value in NO_TELEMETRY.items():
        os.environ.setdefault(name, value)
