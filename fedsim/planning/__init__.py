"""Everything that can be checked before a federation starts, and the plans that come of it."""
