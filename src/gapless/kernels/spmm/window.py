"""The settings of a convolution, as operators take them."""

from typing import NamedTuple


class Window(NamedTuple):
    """Each pair is (down, across). `padding` is that before the first cell; the result's size implies the rest."""

    size: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[int, int]
    dilation: tuple[int, int]
    groups: int

    @staticmethod
    def of(numbers: list[int]) -> "Window | None":
        """The inverse of `numbers`. A linear layer has none."""
        if not numbers:
            return None
        a, b, c, d, e, f, g, h, groups = numbers
        return Window((a, b), (c, d), (e, f), (g, h), groups)

    def numbers(self) -> list[int]:
        return [*self.size, *self.stride, *self.padding, *self.dilation, self.groups]

    @property
    def taps(self) -> int:
        return self.size[0] * self.size[1]

    @property
    def is_pointwise(self) -> bool:
        return self[:3] == ((1, 1), (1, 1), (0, 0))
