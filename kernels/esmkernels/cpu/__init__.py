"""CPU back ends, compiled by numba for the host's vector unit."""
