"""Runs vLLM's unmodified GPU worker on CPU tensors, with the defaults that it has on CUDA.

Triton's interpreter runs the kernels. `graphs`, `memory` and `backends` stand in for what only CUDA
has. Streams and timing are not modelled.
"""


def register():
    return "tests.support.simgpu.platform.SimulatedGpu"
