import pytest

from singax.processes.resources import gpu_environment, gpu_share


@pytest.mark.parametrize(
    ("devices", "groups", "least", "shares"),
    [
        ("01234567", 2, 1, ["0123", "4567"]),
        ("01234567", 3, 2, ["01", "23", "45"]),
        ("57", 3, 1, ["5", "7", "5"]),
        ("01", 2, 2, ["01", "01"]),
    ],
)
def test_gpus_are_dealt_to_the_groups(devices, groups, least, shares):
    found = [gpu_share(devices, group, groups, least) for group in range(groups)]
    assert found == [list(share) for share in shares]


def test_trials_at_once_share_out_the_gpus():
    def shares(slots, listed):
        found = (
            gpu_environment(slot, slots, {"CUDA_VISIBLE_DEVICES": listed}) for slot in range(slots)
        )
        return [variables.get("CUDA_VISIBLE_DEVICES") for variables in found]

    assert shares(2, "4,5,6,7") == ["4,5", "6,7"]
    assert shares(3, "4,5") == ["4", "5", "4"]
    assert shares(1, "4,5") == [None] and shares(2, "") == [None, None]


def test_only_processes_that_share_a_gpu_give_up_preallocation():
    two = {"CUDA_VISIBLE_DEVICES": "4,5"}
    assert "XLA_PYTHON_CLIENT_PREALLOCATE" not in gpu_environment(0, 2, two)
    assert gpu_environment(0, 3, two)["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"
