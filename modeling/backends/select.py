"""Picks the backend for this process."""

import torch

from modeling.backends.base import Backend
from modeling.backends.cpu.backend import CpuBackend


def default_backend() -> Backend:
    """Returns a new one, whose report on shortcuts is empty."""
    if not torch.cuda.is_available():
        return CpuBackend()
    from modeling.backends.cuda.backend import CudaBackend  # only a machine with a GPU needs Triton

    return CudaBackend()
