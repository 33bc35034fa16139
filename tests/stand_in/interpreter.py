"""Makes Triton's interpreter round as a card does. It multiplies bfloat16 as integers, and ignores TF32."""

import numpy as np


def _widened(handle):
    if handle.dtype.is_bf16():
        return (handle.data.astype(np.uint32) << 16).view(np.float32)
    return handle.data.astype(np.float32)


def _to_bfloat16(values):
    """To the nearest, and to even on a tie."""
    bits = values.view(np.uint32)
    return np.where(np.isnan(values), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def round_as_a_card(interpreter):
    builder = interpreter.InterpreterBuilder
    if hasattr(builder, "rounds_as_a_card"):
        return
    real_cast = builder.cast_impl

    def dot(self, a, b, total, precision, *rest):
        operands = [_widened(a), _widened(b)]
        if a.dtype.is_fp32() and precision.name == "TF32":  # The tensor cores drop the last 13 bits.
            operands = [(x.view(np.int32) & -0x2000).view(np.float32) for x in operands]
        return interpreter.TensorHandle(np.matmul(*operands) + total.data, total.dtype.scalar)

    def cast(self, source, target):
        if target.scalar.is_bf16():
            return interpreter.TensorHandle(_to_bfloat16(_widened(source)), target.scalar)
        if source.dtype.is_bf16():
            source = interpreter.TensorHandle(_widened(source), interpreter.tl.float32)
        return real_cast(self, source, target)

    builder.create_dot, builder.cast_impl, builder.rounds_as_a_card = dot, cast, True
