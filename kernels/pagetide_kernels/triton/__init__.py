"""Kernels for NVIDIA GPUs. With TRITON_INTERPRET=1 they also run, slowly, on the CPU.

Kernels specialize on the model and the engine configuration, never on a batch: the largest step
compiles them all. None synchronizes with the host, and every grid depends only on tensor shapes. Launches set
`maxnreg` where ptxas would otherwise spill registers to raise occupancy.
"""

from pagetide_kernels.triton.backend import TritonKernels

__all__ = ["TritonKernels"]
