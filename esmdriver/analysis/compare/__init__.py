"""`compare`: paired differences between twin runs, with confidence intervals."""
