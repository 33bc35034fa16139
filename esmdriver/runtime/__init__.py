"""Setting up a run and stepping it: the time loop, legs, branches and campaigns."""
