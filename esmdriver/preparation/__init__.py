"""`prepare`: climatologies, forcing caches and training sets, made by the coupler that runs use."""
