"""The backward passes of the layers with weights, on any device.

`layer` records a call for autograd. The last `activation` is an operation of its own there, so what remains of most
layers is linear:

- The gradient of its input is the `transposed` layer, applied to the gradient of its result. That is a layer of the
  same kind with its weights rearranged, so the forward kernels compute it.
- The gradient of its `weights` is a sum over the cells, which has a kernel of its own, such as `cpu.conv_backward`.

A `pair` of 1x1 convolutions is not linear. Its wide hidden layer is never stored, but computed again.

Throughout, `grad` is the gradient of an operation's result, contiguous and in float32.
"""
