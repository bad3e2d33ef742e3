"""`fedsim recommend`: a study that picks the most useful setting within the risk limit."""
