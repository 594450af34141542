"""Copies between the host and the device that never make the host wait for a step in flight."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


def copy_to_device(values: Any, dtype: type[np.generic], device: torch.device) -> Tensor:
    return _pin_array(np.asarray(values, dtype), device).to(device, non_blocking=True)


def _pin_array(array: np.ndarray, device: torch.device) -> Tensor:
    # torch does not reuse pinned memory until the copy that reads it has run.
    return torch.from_numpy(array).pin_memory() if device.type == "cuda" else torch.from_numpy(array)


class DeviceBuffer:
    """An int32 tensor at a fixed address, as captured kernels need. Write `host`, then `copy_to_device`."""

    def __init__(self, shape: tuple[int, ...], device: torch.device) -> None:
        self.host = np.zeros(shape, np.int32)
        self.tensor = torch.from_numpy(self.host).to(device)
        self._shares_memory = device.type == "cpu"

    def copy_to_device(self) -> None:
        if not self._shares_memory:
            self.tensor.copy_(_pin_array(self.host, self.tensor.device), non_blocking=True)


class AsyncHostCopy:
    """Copies tensors to the host, as they will be once the work queued so far has run."""

    def __init__(self, device: torch.device, *tensors: Tensor) -> None:
        self._tensors = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        self._event = torch.cuda.current_stream().record_event() if device.type == "cuda" else None

    def wait_for_values(self) -> list[Any]:
        if self._event is not None:
            self._event.synchronize()
        return [tensor.tolist() for tensor in self._tensors]
