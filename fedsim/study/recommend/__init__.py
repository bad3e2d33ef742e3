"""`fedsim recommend`: a study that searches for the most accurate setting without a leak."""
