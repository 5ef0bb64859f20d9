"""The geometry of LLaVA 1.6: an image is padded into the grid of crops that fits it best."""

import math
from collections.abc import Iterable

Size = tuple[int, int]
"""A width and a height."""


def best_grid(image: Size, grids: Iterable[Size]) -> Size:
    """The one that keeps the most of the image's pixels, and then the smallest."""

    def loss(grid: Size) -> tuple[int, int]:
        scale = min(grid[0] / image[0], grid[1] / image[1])
        kept = min(math.prod(int(side * scale) for side in image), math.prod(image))
        return -kept, math.prod(grid)

    return min(grids, key=loss)


def fitted(image: Size, grid: Size) -> Size:
    """The image's size within the grid."""
    across, down = grid[0] / image[0], grid[1] / image[1]
    if across < down:
        return grid[0], min(math.ceil(image[1] * across), grid[1])
    return min(math.ceil(image[0] * down), grid[0]), grid[1]


def unpadded(image: Size, patches: Size) -> Size:
    """The columns and rows of a grid's patches that are not only padding."""

    def kept(count: int, length: float) -> int:
        return count - (count - int(round(length, 7))) // 2 * 2

    (width, height), (columns, rows) = image, patches
    if width / height > columns / rows:
        return columns, kept(rows, height * (columns / width))
    return kept(columns, width * (rows / height)), rows
