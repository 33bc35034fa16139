"""Compiles the Triton kernels for a kind of card, with no GPU, and prints the compiler's resource report.

It runs the paper-size networks' layers with each launch turned into a compilation, so the shapes and the
specialisations are those of a real run. The exit code is 1 if a kernel needs more shared memory than the card has.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from unittest import mock

import numpy as np
import scipy.sparse
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from esmcomponents.ocean.dlesym.network import UNet
from esmdriver import registry
from esmdriver.clock import Calendar
from esmdriver.component import Setup
from esmkernels import attention, axial, backends, factors, halo, layers, noise, sparse, statistics
from esmkernels.gpu import gemm, linear
from esmkernels.gpu import noise as gpu_noise
from esmkernels.precision import OPERANDS
from esmkernels.threads import limit_cores

# The bytes of shared memory that one program may have, by compute capability: A100, L40S or RTX 4090, and H100.
SHARED_MEMORY = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}

# The arguments of a launch that the report shows: the values of the first, and the types of the second.
SIZES = ("CHANNELS", "SECOND_CHANNELS", "INPUTS", "OUTPUTS", "TAPS", "MEMBERS", "BLOCK_TERMS")
MAIN_TENSORS = ("x", "weight", "up_weight")

LINE = "{kernel:<21}{shape:<76}{registers:>10}{spilled:>9}{shared:>8}{tensor_cores:>14}{async_loads!s:>13}"


@dataclass(frozen=True)
class Report:
    """What the compiler says of one kernel. Spills and shared memory are in bytes."""

    kernel: str
    shape: str
    registers: int
    spilled: int
    shared: int
    tensor_cores: str
    async_loads: bool


class Compiler:
    """Stands in for Triton's driver, and turns each launch into a compilation."""

    def __init__(self, capability: int) -> None:
        self.target = GPUTarget("cuda", capability, 32)
        self.reports: dict[str, Report] = {}
        self._run = JITFunction.run

    def get_current_target(self) -> GPUTarget:
        """Returns the kind of card to compile for."""
        return self.target

    def get_current_device(self) -> int:
        """Returns the index of the only card."""
        return 0

    def get_current_stream(self, device: int) -> int:
        """Returns the default stream."""
        return 0

    def launch(self, kernel: JITFunction, arguments: dict) -> None:
        """Compiles a kernel for these keyword arguments, and keeps the report."""
        compiled = self._run(kernel, grid=None, warmup=True, **arguments)
        if compiled.hash not in self.reports:
            self.reports[compiled.hash] = report_on(compiled, kernel.__name__, describe(arguments))


def describe(arguments: dict) -> str:
    """Returns the sizes and types that tell one compilation of a kernel from another."""
    words = [f"{name.lower()}={arguments[name]}" for name in SIZES if arguments.get(name)]
    words += [str(arguments[name].dtype).removeprefix("torch.") for name in MAIN_TENSORS if name in arguments]
    if "tf32" in arguments.get("PRECISION", ""):
        words.append(arguments["PRECISION"])
    return " ".join(words)


def report_on(compiled, name: str, shape: str) -> Report:
    """Returns the resources that a compiled kernel uses."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    code = compiled.asm["ptx"]
    return Report(
        kernel=name,
        shape=shape,
        registers=int(re.search(r"REG:(\d+)", usage)[1]),
        spilled=int(re.search(r"STACK:(\d+)", usage)[1]),
        shared=compiled.metadata.shared,
        tensor_cores=next((word for word in ("wgmma", "mma") if word in code), ""),
        async_loads="cp.async" in code,
    )


def launch_other_kernels() -> None:
    """Launches each kernel that is not a matrix layer's."""
    x = torch.zeros(1, 49152, 136)
    halo.pad(x, 1)
    layers.noise_norm(x[..., :34], x[:, 0, :34], x[:, 0, :34])
    linear.linear(torch.zeros(1, 32), torch.zeros(64, 32), torch.zeros(64))
    gpu_noise.normal(noise.Draw(("any",), [0], 0, 32), x.device)
    for matrix in (scipy.sparse.eye_array(49152), scipy.sparse.csr_array(np.ones((1, 49152)))):
        sparse.Sparse(matrix).apply(x[..., 0])
    for names in (["mean", "std"], ["mean", "std", "q10", "q90", "crps"]):
        statistics.statistics(torch.zeros(50, 64), names, torch.zeros(64) if "crps" in names else None)
    cells = torch.zeros(1, 90, 180, 256)
    axial.Axial(256, activated=True)(cells)
    factors.gated_mix(cells, cells[..., :4], torch.eye(4))
    attention.attend_columns(torch.zeros(8, 36, 16), torch.zeros(36, 16), torch.ones(()), 2)


def wide_layers() -> list[layers.Layer]:
    """Returns the widest layers whose results one program holds whole, and some of the lat-lon emulators'."""
    dense = [layers.Dense(*widths) for widths in [(256, 1024, 256), (192, 384, 192), (128, 128, 186), (372, 256)]]
    return [layers.Conv3x3(192, 192), layers.Pointwise(192, 768, 192), *dense]


def launch_matrix_layers(precision: str, quick: bool) -> None:
    """Launches the convolutions of the paper-size network, or with `quick` those of its largest block."""
    card = torch.device("cuda")
    network = UNet(56, 46)
    layers.set_precision(network, precision, card)
    x = torch.zeros(1, 49152, 136)
    if quick:
        network.decoder[0][0]([x, x], x)
        return
    network(x[..., :56], torch.zeros(1, 32))
    for layer in wide_layers():
        layers.set_precision(layer, precision, card)
        layer(torch.zeros(1, 49152, next(layer.parameters()).shape[1]))


def backpropagate(operation: Callable[..., torch.Tensor], *inputs: torch.Tensor) -> None:
    """Launches an operation and its backward pass."""
    with torch.enable_grad():
        operation(*(x.detach().requires_grad_() for x in inputs)).sum().backward()


def launch_other_backward_passes() -> None:
    """Launches the backward pass of each operation that is not a matrix layer."""
    cells = torch.zeros(1, 90, 180, 256)
    backpropagate(layers.noise_norm, cells, cells[:, 0, 0], cells[:, 0, 0])
    backpropagate(axial.Axial(256, activated=True), cells)
    backpropagate(factors.gated_mix, cells, cells[..., :4], torch.eye(4))
    attend = partial(attention.attend_columns, heads=2)
    backpropagate(attend, torch.zeros(8, 36, 16), torch.zeros(36, 16), torch.ones(()))


def launch_matrix_backward_passes(precision: str, quick: bool) -> None:
    """Launches the backward passes of the paper-size network, or with `quick` those of its commonest block."""
    card = torch.device("cuda")
    network = UNet(56, 46)
    layers.set_precision(network, precision, card)
    x = torch.zeros(1, 49152, 136)
    if quick:
        backpropagate(lambda given: network.encoder[0][1]([given], given), x)
        return
    for learns in (True, False):
        backpropagate(network.requires_grad_(learns), x[..., :56], torch.zeros(1, 32))
    for layer in wide_layers():
        layers.set_precision(layer, precision, card)
        backpropagate(layer, torch.zeros(1, 49152, next(layer.parameters()).shape[1]))


def launch_demo(kind: str, precision: str) -> None:
    """Launches one step of an emulator with its demo weights."""
    component = registry.component_class(kind)
    model = component(component.Settings(type=kind, weights=f"builtin:{kind}-demo"), Setup(Calendar(), 0, 0))
    layers.set_precision(model.emulator, precision, torch.device("cuda"))
    model.sample_step()


@torch.no_grad()
def compile_for(
    capability: int, precisions: list[str], quick: bool, others: bool, demos: list[str], backward: bool = False
) -> list[Report]:
    """Returns a report on each kernel that these launches compile."""
    limit_cores(1)
    compiler = Compiler(capability)
    triton.runtime.driver.set_active(compiler)

    def run(kernel: JITFunction, *, grid, warmup, **arguments) -> None:
        compiler.launch(kernel, arguments)

    with (
        mock.patch.object(JITFunction, "run", run),
        mock.patch.object(backends, "kernel_name", lambda operation, device: f"gpu.{operation}"),
        mock.patch.object(gemm, "shared_memory", lambda device: SHARED_MEMORY[capability]),
    ):
        launch_others = launch_other_backward_passes if backward else launch_other_kernels
        launch_layers = launch_matrix_backward_passes if backward else launch_matrix_layers
        if others:
            launch_others()
        for precision in precisions:
            launch_layers(precision, quick)
            for kind in demos:
                launch_demo(kind, precision)
    return list(compiler.reports.values())


def main() -> None:
    """Prints the report that the command line asks for."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--capability", type=int, choices=SHARED_MEMORY, default=90, help="90 is an H100")
    parser.add_argument("--precision", choices=OPERANDS, action="append", help="by default, all")
    parser.add_argument("--quick", action="store_true", help="of the matrix layers, only the largest block's")
    parser.add_argument("--layers-only", action="store_true", help="no kernels but the matrix layers")
    parser.add_argument("--demo", metavar="TYPE", action="append", default=[], help="also a step of its demo weights")
    parser.add_argument("--backward", action="store_true", help="the kernels of calls that need gradients")
    parser.add_argument("--json", action="store_true")
    given = parser.parse_args()
    reports = compile_for(
        given.capability,
        precisions=given.precision or list(OPERANDS),
        quick=given.quick,
        others=not given.layers_only,
        demos=given.demo,
        backward=given.backward,
    )
    rows = [asdict(report) for report in reports]
    if given.json:
        print(json.dumps(rows))
    else:
        header = {key: key for key in rows[0]}
        for row in [header, *rows]:
            print(LINE.format(**row))
    sys.exit(any(report.shared > SHARED_MEMORY[given.capability] for report in reports))


if __name__ == "__main__":
    main()
