"""Counter-based noise: a draw is a pure function of its key, its member and its time."""

import hashlib
import json
from collections.abc import Sequence

import numpy as np
import torch


def normal(key: Sequence[str | int], members: Sequence[int], time: int, shape: Sequence[int]) -> torch.Tensor:
    """Standard normal float32 values of shape `(member, *shape)`, on the CPU so that all devices get the same."""
    digest = hashlib.sha256(json.dumps(list(key)).encode()).digest()
    philox = np.random.Philox(key=int.from_bytes(digest[:16], "little"))
    generator, state = np.random.Generator(philox), philox.state
    out = np.empty((len(members), *shape), np.float32)
    for member, row in zip(members, out.reshape(len(members), -1)):
        state["state"]["counter"][:] = (0, 0, member, time % 2**64)  # A draw counts up in the two low words.
        philox.state = state
        generator.standard_normal(dtype=np.float32, out=row)
    return torch.from_numpy(out)
