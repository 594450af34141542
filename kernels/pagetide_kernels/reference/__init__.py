"""Every op in plain torch: slow, and the specification that the other backends are tested against."""

from pagetide_kernels.reference.backend import ReferenceKernels

__all__ = ["ReferenceKernels"]
