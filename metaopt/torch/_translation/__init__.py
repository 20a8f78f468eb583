"""Translates a JAX function into PyTorch's own operations. It knows nothing of optimizers.

| File | Does |
|---|---|
| `graph` | Defines the graph that every pass reads and writes |
| `jaxprs` | Reads a jaxpr into a graph |
| `unstacking` | Undoes `vmap` over stacked tensors, so that no stack is ever built |
| `ranks` | Decides which process computes each value, and moves values between processes |
| `ordering` | Orders the work tensor by tensor, so that few temporaries are alive at once |
| `operations` | States each primitive in PyTorch, with the help of `kernels` |
| `program` | Runs those passes, and writes a `torch.fx` module |
"""
