"""Mends Triton's interpreter, which multiplies bfloat16 as integers, ignores TF32, and is needlessly slow."""

from dataclasses import replace

import numpy as np


def _widened(handle):
    if handle.dtype.is_bf16():
        return (handle.data.astype(np.uint32) << 16).view(np.float32)
    return handle.data.astype(np.float32)


def _to_bfloat16(values):
    """To the nearest, and to even on a tie."""
    bits = values.view(np.uint32)
    return np.where(np.isnan(values), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def patch_interpreter(interpreter):
    """Patches Triton's interpreter module, once."""
    if not hasattr(interpreter, "is_mended"):
        _round_as_a_card(interpreter)
        _skip_repeated_work(interpreter)
        _cache_types(interpreter)
        interpreter.is_mended = True


def _skip_repeated_work(interpreter):
    """Stops it testing every integer operation for overflow, and patching its language for every call in a kernel."""
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
    real_launch = interpreter.GridExecutor.__call__
    real_patch = interpreter._patch_lang
    patched = set()

    def launch(self, *args, **kwargs):
        patched.clear()
        return real_launch(self, *args, **kwargs)

    def patch(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return real_patch(function)

    interpreter.GridExecutor.__call__ = launch
    interpreter._patch_lang = patch


def _cache_types(interpreter):
    """Caches the few types and shapes that it would work out again for every value."""
    core = interpreter.tl.core
    real_block = core.block_type.__init__
    real_tensor = core.tensor.__init__
    real_numpy = interpreter._get_np_dtype
    blocks = {}
    tensors = {}
    in_numpy = {}

    def block(self, element_ty, shape):
        key = element_ty.name, *(getattr(size, "value", size) for size in shape)
        if key not in blocks:
            real_block(self, element_ty, shape)
            blocks[key] = dict(vars(self))
        vars(self).update(blocks[key])

    def tensor(self, handle, type):
        if type.name not in tensors:
            real_tensor(self, None, type)
            tensors[type.name] = dict(vars(self))
        vars(self).update(tensors[type.name], handle=handle)

    def numpy_type(type):
        if type.name not in in_numpy:
            in_numpy[type.name] = real_numpy(type)
        return in_numpy[type.name]

    core.block_type.__init__ = block
    core.tensor.__init__ = tensor
    interpreter._get_np_dtype = numpy_type


def _round_as_a_card(interpreter):
    """Makes products and casts round as they do on a card."""
    builder = interpreter.InterpreterBuilder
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

    builder.create_dot = dot
    builder.cast_impl = cast
