"""The benchmark's nets in PyTorch, with layers in the order of their job files."""

from collections.abc import Callable

from torch import Tensor, nn


def _relu() -> nn.Module:
    return nn.ReLU(inplace=True)


def _conv_bn(
    channels: int, filters: int, kernel: int, stride: int = 1, groups: int = 1
) -> nn.Module:
    conv = nn.Conv2d(channels, filters, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(filters))


def _dense_head(features: int, hidden: int, classes: int) -> list[nn.Module]:
    return [nn.Flatten(), nn.Linear(features, hidden), _relu(), nn.Linear(hidden, classes)]


def _pooled_head(channels: int, classes: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes)]


class Residual(nn.Module):
    """A ResNet block, ``relu(body(x) + shortcut(x))``, with a 1x1 shortcut if channels change."""

    def __init__(self, channels: int, filters: int, stride: int, *body: nn.Module) -> None:
        super().__init__()
        same = channels == filters
        self.shortcut = nn.Identity() if same else _conv_bn(channels, filters, 1, stride)
        self.body = nn.Sequential(*body)

    def forward(self, x: Tensor) -> Tensor:
        y = self.body(x)
        y += self.shortcut(x)
        return y.relu_()


class Lstm(nn.Module):
    """A language model with two LSTM layers of 256 units."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(100, 64)
        self.lstm = nn.LSTM(64, 256, num_layers=2, batch_first=True)
        self.logits = nn.Linear(256, 100)

    def forward(self, x: Tensor) -> Tensor:
        return self.logits(self.lstm(self.embed(x))[0])


def mlp() -> nn.Module:
    return nn.Sequential(*_dense_head(784, 512, 256), _relu(), nn.Linear(256, 10))


def lenet() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 20, 5), nn.MaxPool2d(2)),
        *(nn.Conv2d(20, 50, 5), nn.MaxPool2d(2)),
        *_dense_head(50 * 4 * 4, 500, 10),
    )


def cifar_quick() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(3, 32, 5, padding=2), nn.MaxPool2d(3, 2, ceil_mode=True), _relu()),
        *(nn.Conv2d(32, 32, 5, padding=2), _relu(), nn.AvgPool2d(3, 2, ceil_mode=True)),
        *(nn.Conv2d(32, 64, 5, padding=2), _relu(), nn.AvgPool2d(3, 2, ceil_mode=True)),
        *(nn.Flatten(), nn.Linear(64 * 4 * 4, 64), nn.Linear(64, 10)),
    )


def resnet20() -> nn.Module:
    layers, channels = [_conv_bn(3, 16, 3), _relu()], 16
    for filters in [16] * 3 + [32] * 3 + [64] * 3:
        stride = filters // channels
        body = _conv_bn(channels, filters, 3, stride), _relu(), _conv_bn(filters, filters, 3)
        layers.append(Residual(channels, filters, stride, *body))
        channels = filters
    return nn.Sequential(*layers, *_pooled_head(channels, 10))


def vgg() -> nn.Module:
    layers: list[nn.Module] = []
    for channels, filters in [(3, 32), (32, 64), (64, 128)]:
        layers += [nn.Conv2d(channels, filters, 3, padding=1), _relu()]
        layers += [nn.Conv2d(filters, filters, 3, padding=1), _relu(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, *_dense_head(128 * 4 * 4, 256, 10))


def separable() -> nn.Module:
    layers, channels = [_conv_bn(3, 32, 3, 2), _relu()], 32
    for filters, stride in [(64, 1), (128, 2), (128, 1), (256, 2), (256, 1)]:
        layers += [_conv_bn(channels, channels, 3, stride, groups=channels), _relu()]
        layers += [_conv_bn(channels, filters, 1), _relu()]
        channels = filters
    return nn.Sequential(*layers, *_pooled_head(channels, 10))


def odd() -> nn.Module:
    """A convolutional net with odd sizes, which fit no SIMD width exactly."""
    return nn.Sequential(
        *(nn.Conv2d(5, 19, 5, padding=2), _relu(), nn.MaxPool2d(3, 2)),
        *(_conv_bn(19, 37, 3), _relu()),
        *(nn.Conv2d(37, 53, 3, stride=2, padding=1), _relu()),
        *(nn.Conv2d(53, 71, 3), _relu(), nn.AvgPool2d(2)),
        *_dense_head(71 * 4 * 3, 101, 7),
    )


def resnet50() -> nn.Module:
    layers, channels = [_conv_bn(3, 64, 7, 2), _relu(), nn.MaxPool2d(3, 2, 1)], 64
    for narrow, blocks, first_stride in [(64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)]:
        for stride in [first_stride] + [1] * (blocks - 1):
            body = [_conv_bn(channels, narrow, 1), _relu()]
            body += [_conv_bn(narrow, narrow, 3, stride), _relu(), _conv_bn(narrow, 4 * narrow, 1)]
            layers.append(Residual(channels, 4 * narrow, stride, *body))
            channels = 4 * narrow
    return nn.Sequential(*layers, *_pooled_head(channels, 1000))


def mnist_cnn() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 32, 3, padding=1),
        _relu(),
        nn.Conv2d(32, 32, 3, padding=1),
        _relu(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(32 * 14 * 14, 10),
    )


NETS: dict[str, Callable[[], nn.Module]] = {
    "mlp": mlp,
    "lenet": lenet,
    "cifar_quick": cifar_quick,
    "resnet20": resnet20,
    "lstm": Lstm,
    "vgg": vgg,
    "separable": separable,
    "odd": odd,
    "resnet50": resnet50,
    "mnist_cnn": mnist_cnn,
}
