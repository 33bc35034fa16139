"""The numerical operations under esmdriver and its emulators. They take and return torch tensors.

An operation's module, such as `sparse` or `layers`, holds its public interface and a *reference* in plain torch, which
is the best place to learn what it computes. Its tuned *kernels* are in `cpu` (numba) and `gpu` (Triton). `backends`
chooses between a kernel and its reference, and `selftest` compares them. `autograd` gives the kernels their backward
passes, and those of the layers are in `backward`.
"""
