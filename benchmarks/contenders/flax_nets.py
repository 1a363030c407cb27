"""The benchmark's nets in Flax, in training mode, with layers in the order of their job files."""

from collections.abc import Callable

import flax.linen as nn
from jax import Array

# Flax has no ceil mode: the last window's overhang is padding, which an average must not count.
_OVERHANG = ((0, 1), (0, 1))


def _conv(x: Array, filters: int, kernel: int, stride: int = 1, padding: int = 0) -> Array:
    return nn.Conv(filters, (kernel, kernel), stride, padding)(x)


def _conv_bn(x: Array, filters: int, kernel: int, stride: int = 1, groups: int = 1) -> Array:
    window = (kernel, kernel), stride, kernel // 2
    x = nn.Conv(filters, *window, feature_group_count=groups, use_bias=False)(x)
    return nn.BatchNorm(use_running_average=False, momentum=0.9)(x)


def _flatten(x: Array) -> Array:
    return x.reshape(len(x), -1)


class Mlp(nn.Module):
    """A multilayer perceptron with hidden layers of 512 and 256 units."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = nn.relu(nn.Dense(512)(_flatten(x)))
        x = nn.relu(nn.Dense(256)(x))
        return nn.Dense(10)(x)


class LeNet(nn.Module):
    """Caffe's LeNet, for 28x28 images."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = nn.max_pool(_conv(x, 20, 5), (2, 2), (2, 2))
        x = nn.max_pool(_conv(x, 50, 5), (2, 2), (2, 2))
        x = nn.relu(nn.Dense(500)(_flatten(x)))
        return nn.Dense(10)(x)


class CifarQuick(nn.Module):
    """Caffe's "quick" CIFAR-10 net: three 5x5 convolutions, each with pooling."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = nn.relu(nn.max_pool(_conv(x, 32, 5, padding=2), (3, 3), (2, 2), _OVERHANG))
        for filters in (32, 64):
            x = nn.relu(_conv(x, filters, 5, padding=2))
            x = nn.avg_pool(x, (3, 3), (2, 2), _OVERHANG, count_include_pad=False)
        x = nn.Dense(64)(_flatten(x))
        return nn.Dense(10)(x)


class ResNet20(nn.Module):
    """ResNet-20 for CIFAR-10, with projection shortcuts."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = nn.relu(_conv_bn(x, 16, 3))
        for filters in [16] * 3 + [32] * 3 + [64] * 3:
            stride = filters // x.shape[-1]
            shortcut = x if stride == 1 else _conv_bn(x, filters, 1, stride)
            x = nn.relu(_conv_bn(x, filters, 3, stride))
            x = nn.relu(_conv_bn(x, filters, 3) + shortcut)
        return nn.Dense(10)(x.mean((1, 2)))


class Lstm(nn.Module):
    """A language model with two LSTM layers of 256 units."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = nn.Embed(100, 64)(x)
        for _ in range(2):
            x = nn.RNN(nn.OptimizedLSTMCell(256))(x)  # type: ignore[assignment]
        return nn.Dense(100)(x)


class Vgg(nn.Module):
    """A small VGG-style net: three pairs of 3x3 convolutions."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for filters in (32, 64, 128):
            x = nn.relu(_conv(x, filters, 3, padding=1))
            x = nn.relu(_conv(x, filters, 3, padding=1))
            x = nn.max_pool(x, (2, 2), (2, 2))
        x = nn.relu(nn.Dense(256)(_flatten(x)))
        return nn.Dense(10)(x)


class Separable(nn.Module):
    """A MobileNet-style net of depthwise separable convolutions."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = nn.relu(_conv_bn(x, 32, 3, 2))
        for filters, stride in [(64, 1), (128, 2), (128, 1), (256, 2), (256, 1)]:
            x = nn.relu(_conv_bn(x, x.shape[-1], 3, stride, groups=x.shape[-1]))
            x = nn.relu(_conv_bn(x, filters, 1))
        return nn.Dense(10)(x.mean((1, 2)))


class Odd(nn.Module):
    """A convolutional net with odd sizes, which fit no SIMD width exactly."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = nn.max_pool(nn.relu(_conv(x, 19, 5, padding=2)), (3, 3), (2, 2))
        x = nn.relu(_conv_bn(x, 37, 3))
        x = nn.relu(_conv(x, 53, 3, stride=2, padding=1))
        x = nn.avg_pool(nn.relu(_conv(x, 71, 3)), (2, 2), (2, 2))
        x = nn.relu(nn.Dense(101)(_flatten(x)))
        return nn.Dense(7)(x)


class ResNet50(nn.Module):
    """ResNet-50 for ImageNet, with the stride in each bottleneck's 3x3 convolution."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = nn.max_pool(nn.relu(_conv_bn(x, 64, 7, 2)), (3, 3), (2, 2), ((1, 1), (1, 1)))
        for narrow, blocks, first_stride in [(64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)]:
            for stride in [first_stride] + [1] * (blocks - 1):
                wide = 4 * narrow
                shortcut = x if x.shape[-1] == wide else _conv_bn(x, wide, 1, stride)
                x = nn.relu(_conv_bn(x, narrow, 1))
                x = nn.relu(_conv_bn(x, narrow, 3, stride))
                x = nn.relu(_conv_bn(x, wide, 1) + shortcut)
        return nn.Dense(1000)(x.mean((1, 2)))


NETS: dict[str, Callable[[], nn.Module]] = {
    "mlp": Mlp,
    "lenet": LeNet,
    "cifar_quick": CifarQuick,
    "resnet20": ResNet20,
    "lstm": Lstm,
    "vgg": Vgg,
    "separable": Separable,
    "odd": Odd,
    "resnet50": ResNet50,
}
