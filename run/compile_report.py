"""Compiles the Triton kernels for an H100 (sm_90), with no GPU, and prints the compiler's resource report.

It runs the paper-size networks' layers with each launch turned into a compilation, so the shapes and the
specialisations are those of a real run.
"""

import json
import re
import subprocess
import sys
import tempfile
from importlib import import_module

import numpy as np
import scipy.sparse
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction

from esmcomponents.ocean.dlesym.network import UNet
from esmkernels import attention, axial, factors, halo, layers, sparse, statistics

TYPES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16", torch.float64: "fp64"}
TYPES |= {torch.int32: "i32", torch.int64: "i64"}
reports: dict[str, dict] = {}


def compile_only(kernel: JITFunction, *args, grid, warmup, **given) -> None:
    options = {key: given.pop(key) for key in ("num_warps", "num_stages") if key in given}
    signature, aligned = dict.fromkeys(kernel.arg_names, "constexpr"), {}
    for k, (parameter, value) in enumerate(zip(kernel.params, args)):
        tensor = isinstance(value, torch.Tensor)
        signature[parameter.name] = f"*{TYPES[value.dtype]}" if tensor else "i32" if isinstance(value, int) else "fp32"
        if tensor or (isinstance(value, int) and value % 16 == 0 and not parameter.do_not_specialize):
            aligned[k,] = [["tt.divisibility", 16]]
    key = str((kernel.__name__, signature, given, options))
    if key in reports:
        return
    compiled = triton.compile(ASTSource(kernel, signature, given, aligned), GPUTarget("cuda", 90, 32), options)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    shape = {
        name.lower(): given[name]
        for name in ("OWN", "OTHERS", "INPUTS", "OUTPUTS", "TAPS", "CHANNELS", "MEMBERS", "TERMS")
        if given.get(name)
    }
    reports[key] = {
        "kernel": kernel.__name__,
        "shape": " ".join(
            [
                *(f"{name}={size}" for name, size in shape.items()),
                *(signature[n][1:] for n in ("x", "weight", "up") if n in signature),
            ]
        ),
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared": compiled.metadata.shared,
        "wgmma": "wgmma" in compiled.asm["ptx"],
        "async_loads": "cp.async" in compiled.asm["ptx"],
    }


@torch.no_grad()
def launch_everything(quick: bool) -> None:
    from esmkernels.gpu import norm

    x = torch.zeros(1, 49152, 136)
    halo.pad(x, 1)
    norm.noise_norm(x[..., :34], x[:, 0], x[:, 0])
    for matrix in (scipy.sparse.eye_array(49152), scipy.sparse.csr_array(np.ones((1, 49152)))):
        sparse.Sparse(matrix).apply(x[..., 0])
    for names in (["mean", "std"], ["mean", "std", "q10", "q90", "crps"]):
        statistics.statistics(torch.zeros(50, 64), names, torch.zeros(64) if "crps" in names else None)
    cells = torch.zeros(1, 90, 180, 256)
    axial.Axial(256, activated=True)(cells)
    factors.gated_mix(cells, cells[..., :4], torch.eye(4))
    attention.attend_columns(torch.zeros(8, 36, 16), torch.zeros(36, 16), torch.ones(()), 2)
    network = UNet(56, 46)
    for precision in [torch.float16] if quick else [torch.float16, torch.bfloat16, torch.float32]:
        layers.set_precision(network, str(precision).removeprefix("torch."), torch.device("cuda"))
        for widths in [] if quick else [(256, 1024, 256), (192, 384, 192), (128, 128, 186), (372, 256)]:
            layers.set_precision(
                dense := layers.Dense(*widths), str(precision).removeprefix("torch."), torch.device("cuda")
            )
            dense(torch.zeros(1, 16200, widths[0]), skip=torch.zeros(1, 16200, widths[-1]))
        network.decoder[0]([x, x], x) if quick else network(x[..., :56], torch.zeros(1, 32))


if __name__ == "__main__":
    JITFunction.run = compile_only
    for module in (sparse, statistics, layers, axial, factors, attention):
        module.backend = lambda name, _: import_module(f"esmkernels.gpu.{name}")
    launch_everything("--quick" in sys.argv)
    rows = list(reports.values())
    if "--json" in sys.argv:
        print(json.dumps(rows))
    else:
        for row in [{key: key for key in rows[0]}, *rows]:
            print(
                "{kernel:<10}{shape:<56}{registers:>10}{spilled:>9}{shared:>8}{wgmma!s:>7}{async_loads!s:>13}".format(
                    **row
                )
            )
