"""KV pages in tiles, so that window layers can free their part: see scheduling/windows.py."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from blockq.worker.kernels import abi
from blockq.worker.kernels.cpu import Kernels
from blockq.worker.kernels.memory import allocate, round_up
from blockq.worker.kernels.reference import AttentionOptions
from blockq.worker.model.cpu.kv import CpuKV, layer_values
from blockq.worker.model.kv import LayerShape, PagedKV
from blockq.worker.scheduling.windows import WindowTiling

_MOST_WASTE = 1.1  # the size of a page's tiles, against what its layers need
_MOST_GAIN = 16  # pages, for each one that the memory would hold whole


@dataclass(frozen=True, slots=True)
class _TileLayout:
    tile_values: int
    lasting: int  # how many of a page's tiles, which come first
    tiles: int
    spots: dict[int, tuple[int, int]]  # for each layer, its tile and where it begins there


def _lay_out(shapes: Sequence[LayerShape], tile_values: int) -> _TileLayout:
    spots, tiles, lasting = {}, 0, 0
    for windowed in (False, True):
        lasting, filled = tiles, tile_values
        for layer, shape in enumerate(shapes):
            if bool(shape.window) == windowed:
                if filled + layer_values(shape) > tile_values:
                    tiles, filled = tiles + 1, 0
                spots[layer] = tiles - 1, filled
                filled += layer_values(shape)
    return _TileLayout(tile_values, lasting, tiles, spots)


def _best_layout(shapes: Sequence[LayerShape]) -> _TileLayout:
    """Of those that waste least, the one with the fewest tiles for the scheduler to place."""
    widths = [layer_values(shape) for shape in shapes]
    sizes = {width * count for width in widths for count in range(1, len(widths) + 1)}
    layouts = [_lay_out(shapes, size) for size in sorted(sizes) if size >= max(widths)]
    return min(layouts, key=lambda own: (own.tiles * own.tile_values, own.tiles))


def tiles_pay(shapes: Sequence[LayerShape], context: int) -> bool:
    """Whether a sequence can outgrow the windows, and short ones lose little to the tiles."""
    if not 0 < max(shape.window or 0 for shape in shapes) < context:
        return False
    layout = _best_layout(shapes)
    return layout.tiles * layout.tile_values <= _MOST_WASTE * sum(map(layer_values, shapes))


class TiledKV(CpuKV):
    def __init__(self, kernels: Kernels, shapes: Sequence[LayerShape], whole_pages: int) -> None:
        """It takes the memory of `whole_pages` pages, and numbers more, as they shrink with age."""
        self._kernels, self._shapes = kernels, shapes
        self._layout = layout = _best_layout(shapes)
        size = layout.tile_values * kernels.operand.itemsize
        self._page_bytes = size + round_up(size // 64, 64)  # spreads tiles over the cache's sets
        count = whole_pages * CpuKV.page_bytes(kernels, shapes) // self._page_bytes
        count = max(count, layout.tiles)
        self._tiles = allocate(count, self._page_bytes).view(kernels.operand)
        self._layers = tuple(self._tiles[:, layout.spots[at][1] :] for at in range(len(shapes)))
        PagedKV.__init__(self, [self._tiles], "tiles1")
        self.page_count = int(count / max(layout.lasting, layout.tiles / _MOST_GAIN))
        self._places = [array("i", [0]) * self.page_count for _ in range(layout.tiles)]
        window = max(shape.window or 0 for shape in shapes)
        lasting, passing = self._places[: layout.lasting], self._places[layout.lasting :]
        self.window_tiling = WindowTiling(window, count, lasting, passing)

    def describe(self, layer: int, options: AttentionOptions) -> abi.AttentionStruct:
        attention = super().describe(layer, options)
        attention.places, _ = self._places[self._layout.spots[layer][0]].buffer_info()
        return attention

    def copy_page(self, source: int, target: int) -> None:
        for places in self._places:
            self._tiles[places[target]] = self._tiles[places[source]]

    def read_pages(self, pages: Sequence[int]) -> Tensor:
        raise NotImplementedError("a page may have lost its window part")

    def write_pages(self, pages: Sequence[int], content: Tensor) -> None:
        raise NotImplementedError("no file holds pages in tiles")
