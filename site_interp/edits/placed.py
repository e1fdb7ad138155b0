"""A tensor that the hooks of many layers read.

A copy from the CPU makes a GPU finish all that it has queued. So a pass makes each copy once for
each device, and not once in every layer.
"""

from torch import Tensor


class Placed:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self._copies = {tensor.device: tensor}

    def on(self, other: Tensor) -> Tensor:
        """The tensor, on the other one's device."""
        if other.device not in self._copies:
            self._copies[other.device] = self.tensor.to(other.device)
        return self._copies[other.device]
