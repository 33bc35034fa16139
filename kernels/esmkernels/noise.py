"""Counter-based noise: a draw is a pure function of its key, its member and its time."""

import hashlib
import json
from collections.abc import Sequence

import numpy as np
import torch

from esmkernels.threads import parallel_ranges


def normal(key: Sequence[str | int], members: Sequence[int], time: int, shape: Sequence[int]) -> torch.Tensor:
    """Standard normal float32 values of shape `(member, *shape)`, on the CPU so that all devices get the same."""
    digest = hashlib.sha256(json.dumps(list(key)).encode()).digest()
    out = np.empty((len(members), *shape), np.float32)
    rows = out.reshape(len(members), -1)

    def work(first: int, last: int) -> None:
        philox = np.random.Philox(key=int.from_bytes(digest[:16], "little"))
        generator, state = np.random.Generator(philox), philox.state
        for member, row in zip(members[first:last], rows[first:last]):
            state["state"]["counter"][:] = (0, 0, member, time % 2**64)  # A draw counts up in the two low words.
            philox.state = state
            generator.standard_normal(dtype=np.float32, out=row)

    parallel_ranges(work, len(members), 1 + (1 << 18) // max(1, rows.shape[1]))
    return torch.from_numpy(out)
