"""Runs vLLM's unmodified GPU model runner on CPU tensors, under Triton's interpreter."""


def register():
    return "tests.support.simgpu.platform.SimulatedGpu"
