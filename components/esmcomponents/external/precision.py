"""The precision of a network that another program runs."""

from esmdriver.component import Setup


def single_precision(setup: Setup) -> str:
    """We cannot give its operands another type. On a GPU it may use TF32, unless float32 is asked for."""
    return "tf32" if setup.device.type == "cuda" and setup.precision != "float32" else "float32"
