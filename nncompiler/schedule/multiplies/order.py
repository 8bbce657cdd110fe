"""The order in which a product's register tiles are visited."""

from dataclasses import dataclass

from ...ir.index import Affine, unravel
from ...ir.sizes import Extent
from ...ir.types import ceil_div


@dataclass(frozen=True)
class TileOrder:
    """For each of `matrices`, each of the `bundles` of panels sweeps down the `tiles` of rows.

    With several `bands` of rows, all the bundles sweep one before any starts on the next. Matrices that share their
    rows' memory, as the groups of a convolution do, take turns at each tile, so many `neighbours` at a time.
    """

    matrices: Extent
    bundles: Extent
    tiles: Extent
    bands: int = 1
    neighbours: int = 1

    @property
    def band(self) -> Extent:
        """Its tiles."""
        return ceil_div(self.tiles, self.bands)

    @property
    def has_spare_tiles(self) -> bool:
        return self.band * self.bands != self.tiles

    @property
    def extents(self) -> list[Extent]:
        return [self.matrices // self.neighbours, self.bands, self.bundles, self.band, self.neighbours]

    def place(self, job: Affine) -> tuple[Affine, Affine, Affine]:
        """Its matrix, its bundle and its tile."""
        matrix, band, bundle, down, neighbour = unravel(job, self.extents)
        return matrix * self.neighbours + neighbour, bundle, band * self.band + down
