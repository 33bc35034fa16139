"""The GPU kernels, in Triton. Nothing imports this package until a tensor is on a GPU.

Each module has a launcher, which takes torch tensors, and the `@triton.jit` kernels that it launches. To read them:

- A launch `kernel[grid](...)` runs one *program* for each point of the grid, and `tl.program_id` says which one this
  is. A program computes one *tile* of the result, with operations on small tensors much like torch's.
- A tensor argument arrives as a pointer to its first element, so `tl.load(x + offsets, mask, fill)` is a gather. All
  tensors are contiguous.
- The sides of a tile are powers of two, so a mask switches off whatever lies beyond the real size.
- Names in capitals are compile-time constants. Triton compiles a kernel again for each combination of their values.
- Offsets that may pass 2**31 are computed in int64.

Tile shapes follow from the shapes of the inputs and from the card's shared memory. Nothing is tuned at run time and
there are no atomics, so every run sums in the same order. Every launch sets `enable_fp_fusion`, so that the rounding
does not depend on Triton's default.
"""
