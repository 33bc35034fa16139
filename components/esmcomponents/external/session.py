"""An ONNX model, on one thread for each call so that its bits do not depend on the machine's size."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from esmdriver import files
from esmdriver.errors import InputError

Shape = list[int | None]  # None where a size is free.

CUDA = "CUDAExecutionProvider"
_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(double)": np.float64}


class Session:
    def __init__(self, path: str, device: torch.device, precision: str) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.use_deterministic_compute, options.log_severity_level = True, 4
        providers: list = ["CPUExecutionProvider"]
        if device.type == "cuda" and CUDA in onnxruntime.get_available_providers():
            tf32 = int(precision == "tf32")
            providers.insert(
                0, (CUDA, {"device_id": device.index, "cudnn_conv_algo_search": "DEFAULT", "use_tf32": tf32})
            )
        try:
            # torch keeps the weights beside the graph.
            beside = [name for name in (f"{path}.data", f"{path}_data") if Path(name).exists()]
            self.checksums = {name: files.checksum(Path(name)) for name in (path, *beside)}
            self._session = onnxruntime.InferenceSession(path, options, providers)
        except Exception as error:  # Its errors share no base class.
            raise InputError(
                f"Cannot load {path} as an ONNX model: {getattr(error, 'strerror', None) or error}"
            ) from None
        # Where it cannot use the GPU, ONNX Runtime goes on with the CPU, at the start or in any call.
        self._session.disable_fallback()
        if device.type == "cuda" and CUDA not in self._session.get_providers():
            raise InputError(
                f"ONNX Runtime cannot run {path} on the GPU. Install onnxruntime-gpu in place of onnxruntime, "
                "for torch's version of CUDA; or set 'compute.device: cpu'."
            )
        given = self._session.get_inputs()
        if odd := [entry for entry in given if entry.type not in _TYPES]:
            raise InputError(f"The input '{odd[0].name}' of {path} is a {odd[0].type}, and only floats can be given.")
        self._types = {entry.name: _TYPES[entry.type] for entry in given}
        self.inputs: dict[str, Shape] = {
            entry.name: [size if isinstance(size, int) else None for size in entry.shape] for entry in given
        }
        self.outputs: list[str] = [entry.name for entry in self._session.get_outputs()]

    def __call__(self, inputs: Mapping[str, Tensor], output: str) -> Tensor:
        arrays = {name: np.ascontiguousarray(x.cpu().numpy(), self._types[name]) for name, x in inputs.items()}
        return torch.from_numpy(self._session.run([output], arrays)[0]).float()
