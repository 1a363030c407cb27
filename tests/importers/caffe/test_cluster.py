"""A channel-first net trains on several devices as it does on one."""

import numpy as np
import pytest
from importers.caffe.caffe_nets import dense, layer, normal
from small_jobs import assert_close, last_weights, write

import singax

SHAPES = "input_param { shape { dim: [8, 2, 4, 5] } shape { dim: 8 } }"
XAVIER = 'weight_filler { type: "xavier" }'
CONV = f"convolution_param {{ num_output: 4 kernel_size: 3 pad: 1 {XAVIER} }}"
NET = (
    layer(
        "Input",
        "in",
        "",
        "data label",
        "input_param { shape { dim: [8, 2, 4, 5] } shape { dim: 8 } }",
    )
    + layer("Convolution", "first", "data", more=CONV)
    + layer("TanH", "squash", "first", "first")
    + layer("Convolution", "second", "first", more=CONV)
    + layer("Concat", "both", "first second")
    + layer("Pooling", "pool", "both", more="pooling_param { pool: AVE kernel_size: 2 stride: 2 }")
    + dense("ip", "pool", 4, options=XAVIER)
    + layer("SoftmaxWithLoss", "loss", "ip label")
)
SOLVER = f'net_param {{ {NET} }} base_lr: 0.1 momentum: 0.9 lr_policy: "fixed" max_iter: 3'


def weights(out, changes):
    changes = {"cluster.device": "cpu", **changes}
    job = singax.load_job("solver.prototxt", changes, data="data.yaml")
    return last_weights(singax.train(job, out, progress=False).path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"cluster.mesh": {"data": 2, "model": 2}, "net.second.partition": "model"},
        {"cluster.mesh.stage": 2, "net.second.stage": 1},
    ],
    ids=["mesh", "stages"],
)
def test_several_devices_give_the_weights_of_one(changes):
    np.savez("rows.npz", data=normal(16, 2, 4, 5), label=np.arange(16) % 4)
    write("data.yaml", "train: {type: npz, path: rows.npz}")
    write("solver.prototxt", SOLVER)
    assert_close(weights("spread", changes), weights("plain", {}))
