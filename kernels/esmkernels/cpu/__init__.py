"""The CPU kernels, compiled by numba for the host's vector unit.

Each module has a launcher, which takes torch tensors, and the `@kernel` functions that it calls with numpy views of
them. To read them:

- A kernel computes the items from `first` up to `last`, on one thread. The launcher divides the items among the cores
  with `parallel_ranges`, whose `grain` is the least work that is worth waking another core for.
- Arithmetic is on explicit vectors of `LANES` floats, which `simd` provides. They mostly run along the channels.
- Loads and stores take a flat index into a contiguous array of any shape. The masked ones handle the end of a row.
- Kernels allocate nothing and check no bounds. The launcher passes in their scratch space.
- numba passes the fields of a named tuple as separate arguments, so grouping them costs nothing.
- Casting an index to an unsigned type spares numba's test for a negative one.

Every sum runs in a fixed order, so no result depends on the batch or on the number of cores.
"""
