"""Operations on long arrays of 16-bit codes, as packed files hold them."""

from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from esmkernels.backends import dispatch
from esmkernels.memory import empty
from esmkernels.threads import GRAIN, parallel_ranges

CODES = 1 << 16


def look_up(table: Tensor, codes: np.ndarray) -> Tensor:
    """Returns the entry of a table on the CPU for each of some uint16 codes."""

    def tuned(module: ModuleType) -> Tensor:
        out = empty(*codes.shape, dtype=table.dtype)
        flat_out = out.numpy().reshape(-1)
        flat_codes = codes.ravel()

        def work(first: int, last: int) -> None:
            module.look_up(table.numpy(), flat_codes[first:last], flat_out[first:last])

        parallel_ranges(work, codes.size, GRAIN)
        return out

    return dispatch("streams", table.device, tuned, reference=lambda: torch.from_numpy(table.numpy()[codes]))


def count_codes(codes: np.ndarray) -> np.ndarray:
    """Returns how often each uint16 code occurs."""

    def tuned(module: ModuleType) -> np.ndarray:
        counts = np.zeros(CODES, np.int64)
        module.count_codes(codes.ravel(), counts)
        return counts

    return dispatch(
        "streams", torch.device("cpu"), tuned, reference=lambda: np.bincount(codes.ravel(), minlength=CODES)
    )
