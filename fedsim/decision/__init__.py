"""From evidence to verdicts, as pure functions. `decide.py` decides, and `policy.py` has every threshold."""
