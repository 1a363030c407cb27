import pytest
from small_jobs import refusal

from singax.processes import peers
from singax.processes.peers import Peers, find_peers
from singax.processes.resources import visible_gpus


def srun(tasks, nodes, per_node, rank=0, node=0, local=0, **more):
    names = "STEP_NUM_TASKS STEP_NODELIST STEP_TASKS_PER_NODE PROCID NODEID LOCALID JOB_ID STEP_ID"
    values = tasks, nodes, per_node, rank, node, local, 77, 0
    return {f"SLURM_{k}": str(v) for k, v in zip(names.split(), values, strict=True)} | more


def found(environment, **flags):
    return find_peers(**flags, environment=environment)


def host(environment):
    return found(environment).coordinator.rpartition(":")[0]


@pytest.mark.parametrize(
    "environment",
    [
        {},
        {"SLURM_JOB_ID": "1", "SLURM_NTASKS": "4", "SLURM_PROCID": "0"},  # a batch script itself
        srun(1, "node1", "1", SLURM_NTASKS="4"),
        {"KUBERNETES_SERVICE_HOST": "cluster"},
        {"OMPI_COMM_WORLD_SIZE": "1", "OMPI_COMM_WORLD_LOCAL_SIZE": "1"},
        srun(4, "node1", "4", SINGAX_PROCESSES="1"),
    ],
)
def test_a_process_on_its_own_has_no_peers(environment):
    assert found(environment) is None


def test_one_slurm_task_on_a_node_uses_all_its_gpus():
    peer = found(srun(2, "gpu[1-2]", "1(x2)", rank=1, node=1))
    assert (peer.processes, peer.rank, peer.gpus(4)) == (2, 1, None)


def test_a_slurm_task_that_sees_one_gpu_uses_that_one():
    assert found(srun(4, "gpu1", "4", rank=1, local=1)).gpus(1) is None


def test_tasks_share_a_nodes_gpus_unless_slurm_has_bound_them():
    uneven = srun(10, "gpu[1-3]", "4(x2),2", rank=9, node=2, local=1)
    assert found(uneven).gpus(4) == [2, 3]
    assert found(uneven | {"SLURM_GPUS_PER_TASK": "2"}).gpus(2) is None
    assert "2 processes on this machine cannot share its 3 GPUs" in refusal(found(uneven).gpus, 3)


@pytest.mark.parametrize(
    ("nodes", "first"),
    [
        ("n[007-009,012],other", "n007"),
        ("a,b", "a"),
        ("r[1-2]n[03,05]", "r1n03"),
        ("gpu-a[1,3]", "gpu-a1"),
        ("gpu-a1", "127.0.0.1"),
    ],
)
def test_the_coordinator_is_the_first_node_or_loopback(nodes, first):
    assert host(srun(2, nodes, "2")) == first


def test_steps_of_one_job_get_different_ports():
    first, second = (found(srun(2, "n", "2", SLURM_STEP_ID=step)).coordinator for step in "01")
    assert first != second


def test_mpi_beats_slurm_and_needs_a_coordinator_only_across_machines():
    mpi = {
        f"OMPI_COMM_WORLD_{k}": v for k, v in {"SIZE": "4", "RANK": "3", "LOCAL_RANK": "1"}.items()
    }
    here = found(srun(2, "n[1-2]", "1(x2)") | mpi | {"OMPI_COMM_WORLD_LOCAL_SIZE": "4"})
    assert (here.processes, here.rank, here.on_loopback) == (4, 3, True)
    across = {"PMI_SIZE": "4", "PMI_RANK": "3", "MPI_LOCALNRANKS": "2", "MPI_LOCALRANKID": "1"}
    assert "needs --coordinator" in refusal(found, across)
    assert found(across, coordinator="head:99") == Peers("head:99", 4, 3, (1, 2), "deactivate")


def test_an_indexed_kubernetes_job_gives_the_rank():
    pod = {"KUBERNETES_SERVICE_HOST": "cluster", "JOB_COMPLETION_INDEX": "2"}
    told = pod | {"SINGAX_COORDINATOR": "job-0.pods:99", "SINGAX_PROCESSES": "3"}
    assert found(told) == Peers("job-0.pods:99", 3, 2, None, "deactivate")
    assert '".[k8s]"' in refusal(found, pod)


def test_a_tpu_pod_is_left_to_jax(monkeypatch):
    monkeypatch.setattr(peers, "_is_tpu_host", lambda: True)
    assert found({"TPU_WORKER_HOSTNAMES": "a,b"}) == Peers()
    assert found({"TPU_WORKER_HOSTNAMES": "localhost"}) is None


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"processes": 2}, "needs --coordinator and --rank"),
        ({"coordinator": "head", "processes": 2, "rank": 0}, "HOST:PORT"),
        ({"coordinator": "head:99999", "processes": 2, "rank": 0}, "HOST:PORT"),
        ({"coordinator": "head:99", "processes": 2, "rank": 2}, "rank 2 is not among 2"),
    ],
)
def test_flags_that_do_not_add_up_are_refused(flags, words):
    assert words in refusal(found, {}, **flags)


def test_variables_are_read_with_care():
    assert 'SINGAX_RANK is "two"' in refusal(found, {"SINGAX_RANK": "two"})
    visible = [visible_gpus({"CUDA_VISIBLE_DEVICES": v}) for v in ("", "-1", "3", "0,GPU-a")]
    assert visible == [[], [], ["3"], ["0", "GPU-a"]]
