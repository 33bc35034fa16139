"""OceanFlow: a deterministic reference ensemble, reshaped about its mean by a flow that couples the members."""
