import pytest
from small_jobs import JOB, cli, refusal, write_job

import singax


@pytest.mark.parametrize(
    ("cluster", "message"),
    [
        ("worker_groups: 2, server_groups: 3", "each of the 3 server_groups needs a worker group"),
        ("worker_groups: 2, sync_every: 5", "sync_every has no effect"),
        ("worker_groups: 2, server_groups: 2, max_staleness: 1", "max_staleness has no effect"),
        (
            "max_staleness: 0, group_timeout: 5",
            "max_staleness and group_timeout can take effect only",
        ),
        ("scheduler: 'head:8786'", "scheduler can take effect only with 2 or more worker_groups"),
        ("worker_groups: 2, scheduler: head", "an address such as tcp://host:8786"),
        ("worker_groups: 2, scheduler: 'http://head:8786'", "an address such as"),
        ("worker_groups: 2, scheduler: 'head:87860'", "an address such as"),
        ("worker_groups: 1e6", "1024"),
    ],
)
def test_a_key_that_could_have_no_effect_is_refused_at_its_line(cluster, message):
    found = refusal(singax.load_job, write_job(f"{JOB}cluster: {{{cluster}}}"))
    assert found.startswith("job.yaml:13:") and message in found


@pytest.mark.parametrize("address", ["TCP://Head:8786/", "tls://[::1]:8786", "10.0.0.1:8786"])
def test_an_address_is_read_as_people_write_it(address):
    cluster = {"worker_groups": 2, "scheduler": address}
    job = singax.load_job(write_job(), {"cluster": cluster})
    assert job.cluster.scheduler == address.lower().rstrip("/")


def test_check_names_all_that_groups_cannot_do():
    keys = [
        "train.algorithm=bptt",
        "train.deterministic=true",
        "train.data_on_device=true",
        "train.steps_per_dispatch=4",
        "cluster.shard_state=true",
        "cluster.mesh.stage=2",
    ]
    words = [word for key in [*keys, "cluster.worker_groups=3"] for word in ("--set", key)]
    result = cli("check", write_job(), *words)
    assert result.exit_code == 2
    for key in keys:
        assert f"{key.partition('=')[0]} does not go with 3 worker groups" in result.stderr
