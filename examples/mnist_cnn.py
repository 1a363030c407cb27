"""A CNN on Fashion-MNIST, written as for SINGA: only the import differs.

python examples/mnist_cnn.py [--use_gpu] [--epochs N] [--trace FOLDER]
"""

import argparse
import time

import numpy as np

import singax
from singax import autograd, device, opt, tensor

BATCH_SIZE = 100
CLASSES = 10


class CNN:
    def __init__(self):
        self.conv1 = autograd.Conv2d(1, 32, 3, padding=1)
        self.conv2 = autograd.Conv2d(32, 32, 3, padding=1)
        self.pooling = autograd.MaxPool2d(2, 2)
        self.linear = autograd.Linear(32 * 14 * 14, CLASSES)

    def forward(self, x):
        y = autograd.relu(self.conv1(x))
        y = autograd.relu(self.conv2(y))
        y = autograd.flatten(self.pooling(y))
        return self.linear(y)


def load(split, rows):
    """Channel-first images in [0, 1], and one-hot labels."""
    columns = singax.data.SOURCES["fashion_mnist"](split=split).read().columns
    chosen = np.arange(len(columns["y"]))[:rows]
    images, labels = columns["x"][chosen], columns["y"][chosen]
    return images.transpose(0, 3, 1, 2), np.eye(CLASSES, dtype=np.float32)[labels]


def run_epoch(model, dev, images, labels, order, sgd=None):
    """The mean loss and the accuracy. The last batch is as short as the rows that are left."""
    autograd.training = sgd is not None
    total = correct = 0
    for start in range(0, len(order), BATCH_SIZE):
        rows = order[start : start + BATCH_SIZE]
        x = tensor.Tensor(device=dev, data=images[rows])
        t = tensor.Tensor(device=dev, data=labels[rows], requires_grad=False)
        y = model.forward(x)
        loss = autograd.softmax_cross_entropy(y, t)
        if sgd is not None:
            for p, g in autograd.backward(loss):
                sgd.update(p, g)
        total += tensor.to_numpy(loss)[0] * len(rows)
        correct += (tensor.to_numpy(y).argmax(1) == labels[rows].argmax(1)).sum()
    return total / len(order), correct / len(order)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--use_gpu", action="store_true", help="the first GPU, not the CPU")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--rows", type=int, default=59_950, help="how many images of each split")
    parser.add_argument("--trace", metavar="FOLDER", help="save the trained model as a job")
    args = parser.parse_args(arguments)
    try:
        dev = device.create_cuda_gpu() if args.use_gpu else device.get_default_device()
        train, test = load("train", args.rows), load("test", args.rows)
    except singax.InputError as error:
        parser.exit(2, f"{error}\n")

    dev.SetRandSeed(0)
    random = np.random.default_rng(0)
    model, sgd = CNN(), opt.SGD(lr=0.02, momentum=0.9, weight_decay=1e-5)
    for epoch in range(1, args.epochs + 1):
        started = time.time()
        loss, _ = run_epoch(model, dev, *train, random.permutation(len(train[0])), sgd)
        _, accuracy = run_epoch(model, dev, *test, np.arange(len(test[0])))
        seconds = time.time() - started
        print(f"epoch {epoch}: loss {loss:.4f}, test accuracy {accuracy:.4f}, {seconds:.0f} s")

    if args.trace:
        traced = singax.trace(model.forward, tensor.from_numpy(train[0][:BATCH_SIZE], dev))
        data = {"train": "fashion_mnist", "test": "fashion_mnist"}
        judges = {"loss": "softmax_loss", "metrics": ["accuracy"]}
        settings = {"epochs": 1, "batch_size": BATCH_SIZE}
        traced.save(args.trace, data=data, updater=sgd, train=settings, **judges)
        print(f"saved; go on with: singax train {args.trace}/job.yaml")


if __name__ == "__main__":
    main()
