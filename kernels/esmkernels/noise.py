"""Counter-based noise: a draw is a pure function of its key, its member and its time.

It is numpy's float32 normal distribution on numpy's Philox generator. A GPU computes those same numbers itself.
"""

import hashlib
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from esmkernels.backends import dispatch
from esmkernels.threads import GRAIN, parallel_ranges
from esmkernels.transfer import to_device

HOST = torch.device("cpu")


@dataclass(frozen=True)
class Draw:
    """A request for `count` normal values for each member.

    Philox's counter has four words. It counts up in the first two, and the others are the member and the time.
    """

    key: Sequence[str | int]
    members: Sequence[int]
    time: int
    count: int

    @property
    def philox_key(self) -> np.ndarray:
        """The key as Philox takes it, in two 64-bit words."""
        digest = hashlib.sha256(json.dumps(list(self.key)).encode()).digest()
        return np.frombuffer(digest[:16], "<u8")


def normal(
    key: Sequence[str | int], members: Sequence[int], time: int, shape: Sequence[int], device: torch.device = HOST
) -> Tensor:
    """Returns standard normal float32 values of shape `(member, *shape)`."""
    draw = Draw(key, members, time, math.prod(shape))

    def from_host() -> Tensor:
        return to_device(reference(draw), device)

    if device.type == "cuda" and draw.count:
        values = dispatch("noise", device, lambda module: module.normal(draw, device), from_host)
    else:
        values = from_host()
    return values.view(len(members), *shape)


def reference(draw: Draw) -> Tensor:
    """Returns the draw's values from numpy, `(member, value)`."""
    out = np.empty((len(draw.members), draw.count), np.float32)
    key = draw.philox_key

    def work(first: int, last: int) -> None:
        philox = np.random.Philox(key=key)
        generator = np.random.Generator(philox)
        state = philox.state
        for member, row in zip(draw.members[first:last], out[first:last]):
            state["state"]["counter"][:] = (0, 0, member, draw.time % 2**64)
            philox.state = state
            generator.standard_normal(dtype=np.float32, out=row)

    parallel_ranges(work, len(draw.members), grain=1 + GRAIN // max(1, draw.count))
    return torch.from_numpy(out)
