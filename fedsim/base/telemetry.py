"""Keeping libraries from calling home."""

# Flower, Ray and the model hub read these when they are imported, and report home without them.
NO_TELEMETRY = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    # A head from `ray start` reports once even so, to say that statistics are off.
    "RAY_USAGE_STATS_REPORT_URL": "",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
