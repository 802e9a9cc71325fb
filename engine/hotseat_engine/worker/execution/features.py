"""Runs the vision tower a layer at a time, and keeps what it has made in host memory."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hotseat_engine.ipc.messages import Pixels
from hotseat_engine.models.towers.tower import Tower
from hotseat_engine.scheduler.batch import TowerLayer
from hotseat_engine.worker.execution.inputs import FeatureRows
from hotseat_kernels.interface.kernels import Kernels


def stripes(size: tuple[int, int]) -> Pixels:
    """Returns a tile of this height and width for probes and rehearsals. It is always the same."""
    values = np.resize(np.arange(251, dtype=np.uint8), (*size, 3))
    return Pixels(values.tobytes(), *size, mean=(0.5,) * 3, std=(0.5,) * 3)


@dataclass
class _Begun:
    """A tile that is on its way through the tower."""

    size: tuple[int, int]
    state: list[Tensor]


class TileFeatures:
    """Owns one rank's image features, and the tiles that are under way.

    Between steps all of them are in host memory. So a pause has nothing to save, and the tower and the
    decoder never share the activations' budget. `scheduler/encoder_cache.py` decides what is made and kept.
    """

    def __init__(self, tower: Tower, device: torch.device) -> None:
        self._tower = tower
        self._device = device
        self._begun: dict[bytes, _Begun] = {}
        self._features: dict[bytes, Tensor] = {}

    @torch.inference_mode()
    def run(self, layer: TowerLayer, kernels: Kernels) -> None:
        """Takes a tile through one layer, and after the last makes its features. A failure loses the tile."""
        tower = self._tower
        tile = self._begin(layer.pixels, kernels) if layer.pixels else self._begun.pop(layer.key)
        tile.state = [part.to(self._device) for part in tile.state]
        # A tower without layers still takes one call.
        if layer.number < tower.depth:
            tile.state = tower.layer(layer.number, tile.state, tile.size, kernels)
        if layer.number + 1 < tower.depth:
            self._begun[layer.key] = tile
        else:
            self._features[layer.key] = tower.finish(tile.state, tile.size, kernels).cpu()

    def park(self) -> None:
        """Moves the tile that is under way off the device."""
        for tile in self._begun.values():
            tile.state = [part.cpu() for part in tile.state]

    def drop(self, keys: Iterable[bytes]) -> None:
        for key in keys:
            self._begun.pop(key, None)
            self._features.pop(key, None)

    def on_device(self, wanted: list[FeatureRows]) -> Tensor:
        """Returns these rows of features, one after another."""
        return torch.cat([self._features[key][rows] for key, rows in wanted]).to(self._device)

    @torch.inference_mode()
    def probe(self, kernels: Kernels) -> Tensor:
        """Returns the smallest tile's features after only one layer, which launches each kind of kernel."""
        tower = self._tower
        tile = self._begin(stripes(tower.spec.smallest), kernels)
        state = tower.layer(0, tile.state, tile.size, kernels) if tower.depth else tile.state
        return tower.finish(state, tile.size, kernels)

    def _begin(self, pixels: Pixels, kernels: Kernels) -> _Begun:
        size = pixels.height, pixels.width
        values = torch.tensor(np.frombuffer(pixels.data, np.uint8).reshape(*size, -1), device=self._device)
        return _Begun(size, self._tower.begin(values, pixels.mean, pixels.std, kernels))
