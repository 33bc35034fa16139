"""GPU back ends, in Triton. Nothing imports this package until a tensor is on a GPU."""
