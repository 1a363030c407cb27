"""The benchmark's jobs, and its count of their FLOPs."""

import pytest

from benchmarks.contenders import with_singax
from benchmarks.workloads import BATCHES, JOBS, WORKLOADS, Workload


@pytest.mark.parametrize("name", WORKLOADS)
def test_each_job_has_as_much_data_as_the_peers(name):
    job = with_singax.load(WORKLOADS[name])
    assert job.data.train.rows == BATCHES * job.train.batch_size


@pytest.mark.parametrize(("causal", "pairs"), [(True, 15), (False, 25)])
def test_attention_counts_only_the_keys_that_a_query_sees(causal, pairs, tmp_path):
    changes = {"data.train.shape": [5], "net.attention.causal": causal}
    net = with_singax.description(Workload("a", JOBS / "attention.yaml", changes), tmp_path)
    multiply_adds = 5 * 4 * 256 * 256 + 2 * pairs * 256 + 5 * 256 * 16
    assert net.flops == 3 * 2 * multiply_adds


def test_padding_counts_no_flops(tmp_path):
    changes = {"data.train.shape": [5], "data.train.min_length": 1, "net.embed.padding": 0}
    net = with_singax.description(Workload("a", JOBS / "attention.yaml", changes), tmp_path)
    lengths = (net.batch(2 * BATCHES)["x"] != 0).sum(1)
    multiply_adds = lengths * (4 * 256 * 256 + (lengths + 1) * 256 + 256 * 16)
    assert net.flops == pytest.approx(3 * 2 * multiply_adds.mean())
