"""The sliding-window geometry that convolution and pooling share."""

from dataclasses import dataclass
from math import prod

from singax.kernels.native import Shape

Sizes = tuple[int, ...]
Padding = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Window:
    """A convolution's or pool's sliding window, over an input with the spatial ``sizes``."""

    sizes: Sizes
    kernel: Sizes
    stride: Sizes
    padding: Padding
    dilation: Sizes

    @property
    def outputs(self) -> Sizes:
        """The output's size along each spatial axis."""
        return tuple(
            (size + low + high - (taps - 1) * gap - 1) // step + 1
            for size, taps, step, (low, high), gap in zip(
                self.sizes, self.kernel, self.stride, self.padding, self.dilation, strict=True
            )
        )

    @property
    def native(self) -> bool:
        """Whether the native kernels support this window: 1-D or 2-D, and not cropped in front."""
        return len(self.sizes) in (1, 2) and all(low >= 0 for low, _ in self.padding)

    @property
    def stencil(self) -> bool:
        """Whether the native pooling kernels support it: they index a window in a byte."""
        return self.native and prod(self.kernel) <= 256

    @property
    def attributes(self) -> dict[str, Sizes]:
        """The window as FFI attributes for ``csrc/conv/window.h``. A sequence has a height of 1."""
        before = (low for low, _ in self.padding)
        fields = self.sizes, self.outputs, self.kernel, self.stride, self.dilation, before
        axes = list(zip(*fields, strict=True))
        vertical = axes[-2] if len(axes) > 1 else (1, 1, 1, 1, 1, 0)
        return {"vertical": vertical, "horizontal": axes[-1]}

    def output_shape(self, x: Shape, channels: int) -> Shape:
        return (x[0], *self.outputs, channels)
