"""Tensors in, tensors out. Each operation has a plain torch reference, a numba back end and a Triton back end."""
