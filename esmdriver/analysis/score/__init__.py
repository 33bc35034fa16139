"""`score`: the skill of runs against a reference, beside simple baselines."""
