"""The types in which matrices are multiplied. Sums are always in float32."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

# How each precision holds its operands. TF32 is a float32 of which a GPU reads only 10 bits of the mantissa.
OPERANDS = {"float32": torch.float32, "tf32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


def round_to_tf32(x: torch.Tensor) -> torch.Tensor:
    """Returns the nearest float32 values that TF32 holds exactly."""
    last_place = 1 << 13  # TF32 drops 13 bits.
    return ((x.view(torch.int32) + last_place // 2) & -last_place).view(torch.float32)


def asked_of_torch(device: torch.device) -> str:
    """Returns the precision in which torch would now convolve float32 tensors on a device."""
    if torch.is_autocast_enabled(device.type):
        return str(torch.get_autocast_dtype(device.type)).removeprefix("torch.")
    return "tf32" if device.type == "cuda" and torch.backends.cudnn.allow_tf32 else "float32"


@contextmanager
def torch_precision(precision: str, device: torch.device) -> Iterator[None]:
    """Makes torch's own GPU operations keep to a precision, whatever the process had asked of them.

    Convolutions use TF32 unless the precision is float32, and matrix products never do. cuDNN picks its algorithms by
    rule, since timing them would pick others in the next leg.
    """
    if device.type != "cuda":
        yield
        return
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    deterministic = not torch.is_grad_enabled()
    allow_tf32 = precision != "float32"
    try:
        with torch.backends.cudnn.flags(
            enabled=True, benchmark=False, deterministic=deterministic, allow_tf32=allow_tf32
        ):
            yield
    finally:
        torch.set_float32_matmul_precision(before)
