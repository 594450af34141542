"""Kernels for the CPU: numba, with explicit SIMD, compiled for the host CPU."""

from pagetide_kernels.cpu.backend import CpuKernels

__all__ = ["CpuKernels"]
