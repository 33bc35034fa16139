"""Reads the tensors of a restart."""

from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from esmdriver import files
from esmdriver.rundir.restart import Damaged, read_manifest, reading
from esmdriver.rundir.snapshot import Snapshot
from esmkernels.threads import parallel


def load_restart(path: Path, members: range, device: torch.device, prefix: str = "") -> Snapshot:
    """Reads some members of the tensors whose keys have a prefix, from whichever files hold them."""
    manifest = read_manifest(path)
    needed = [
        (name, entry)
        for name, entry in manifest["files"].items()
        if entry["members"][0] < members.stop and members.start < entry["members"][1]
    ]
    blocks: list[dict[str, Tensor]] = [{} for _ in needed]

    def read(k: int) -> None:
        name, entry = needed[k]
        if files.checksum(path / name) != entry["sha256"]:
            raise Damaged(f"{name} does not match its checksum")
        first, last = entry["members"]
        rows = slice(max(members.start - first, 0), min(members.stop, last) - first)
        with safe_open(path / name, "pt") as file:
            blocks[k] = {key: file.get_slice(key)[rows] for key in file.keys() if key.startswith(prefix)}  # noqa: SIM118

    try:
        with reading(path):
            parallel(read, len(needed))
    except SafetensorError as error:
        raise Damaged(str(error)) from error
    keys = blocks[0] if blocks else ()
    return Snapshot({key: torch.cat([block[key] for block in blocks]).to(device) for key in keys}, manifest["facts"])
