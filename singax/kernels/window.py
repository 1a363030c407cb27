"""The geometry that convolution and pooling share."""

from dataclasses import dataclass
from math import prod

from singax.kernels.native import Shape
from singax.kernels.reference import Padding, Sizes


@dataclass(frozen=True)
class Window:
    """A window that slides over the spatial axes of an input of the given ``sizes``."""

    sizes: Sizes
    kernel: Sizes
    stride: Sizes
    padding: Padding
    dilation: Sizes

    @property
    def outputs(self) -> Sizes:
        return tuple(
            (size + low + high - (taps - 1) * gap - 1) // step + 1
            for size, taps, step, (low, high), gap in zip(
                self.sizes, self.kernel, self.stride, self.padding, self.dilation, strict=True
            )
        )

    @property
    def native(self) -> bool:
        """Whether the native kernels cover it: one or two axes, and no cropping."""
        return len(self.sizes) in (1, 2) and min(map(min, self.padding)) >= 0

    @property
    def stencil(self) -> bool:
        """Whether those that treat each channel alone do: they number the taps in one byte."""
        return self.native and prod(self.kernel) <= 256

    @property
    def attributes(self) -> dict[str, Sizes]:
        """As ``csrc/window.h`` reads it. A sequence is an image of height 1."""
        before = (low for low, _ in self.padding)
        fields = self.sizes, self.outputs, self.kernel, self.stride, self.dilation, before
        *_, vertical, horizontal = (1, 1, 1, 1, 1, 0), *zip(*fields, strict=True)
        return {"vertical": vertical, "horizontal": horizontal}

    def output_shape(self, x: Shape, channels: int) -> Shape:
        return (x[0], *self.outputs, channels)
