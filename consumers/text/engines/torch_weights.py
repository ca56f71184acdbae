"""The torch engine's weights, as the plane's tensors. It computes with dequantised values, and keeps the codes."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from russet.models.network import Network
from russet.models.tensors import from_bits, to_bits
from russet.weights.planes import GROUP, Bits, WeightFormat, dequantised, quantised_part_names
from russet.weights.updates import Patch


class TorchWeights:
    def __init__(self, network: Network, form: WeightFormat) -> None:
        self._views: dict[str, Tensor] = dict(network.views())
        self._coded: dict[str, Bits] = {}
        self._replaced: set[str] = set()
        """Matrices with a part written whole, whose values are still to be worked out."""
        self.shapes = {name: tuple(view.shape) for name, view in self._views.items()}
        for name, shape in list(self.shapes.items()):
            if form.quantises(name, shape):
                codes, *others = quantised_part_names(name)
                self._coded[codes] = np.zeros(shape, np.uint8)
                self._coded |= {other: np.zeros((shape[0], shape[1] // GROUP), np.uint16) for other in others}
        self.shapes |= {name: bits.shape for name, bits in self._coded.items()}

    def read(self, name: str) -> Bits:
        return self._coded[name].flatten() if name in self._coded else to_bits(self._views[name]).reshape(-1)

    def write(self, patch: Patch) -> None:
        if patch.name not in self._coded:
            flat = self._views[patch.name].view(-1)
            values = from_bits(patch.values).to(flat.device)
            if patch.positions is None:
                flat.copy_(values)
            else:
                flat[torch.from_numpy(patch.positions).to(flat.device)] = values.to(flat.dtype)
            return
        matrix, where = quantised_part_names(patch.name)[0], patch.positions
        self._coded[patch.name].reshape(-1)[slice(None) if where is None else where] = patch.values
        if where is None:
            self._replaced.add(matrix)
        elif matrix not in self._replaced:
            self._dequantise(matrix, np.unique(where // GROUP) if patch.name == matrix else where)

    def settle(self) -> None:
        """Call between writing and computing."""
        for matrix in list(self._replaced):
            self._dequantise(matrix, slice(None))
            self._replaced.remove(matrix)

    def _dequantise(self, matrix: str, groups: NDArray[np.int64] | slice) -> None:
        target = self._views[matrix].view(-1, GROUP)
        coded = (self._coded[name].reshape(len(target), -1)[groups] for name in quantised_part_names(matrix))
        where = groups if isinstance(groups, slice) else torch.from_numpy(groups).to(target.device)
        target[where] = torch.from_numpy(dequantised(*coded)).to(target)
