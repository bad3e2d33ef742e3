"""Python runs this in each process that a test starts. It takes a third off their imports and their exit."""

import atexit
import gc
import importlib
import os

# By default the collector walks the modules of torch and transformers over and over while they load.
gc.set_threshold(200_000)
atexit.register(gc.freeze)
# No test cuts the power, and tests write gigabytes that are deleted before they need reach the disk.
os.fsync = lambda handle: None
for name in os.environ.pop("FEDSIM_TESTS_PRELOAD", "").split():
    importlib.import_module(name)
