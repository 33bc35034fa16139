"""Example namelists. `esmdriver init` lists them."""
