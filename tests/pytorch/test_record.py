"""The stored results against PyTorch itself, where it is installed."""

import numpy as np
import pytest
from pytorch.stored import FILE


@pytest.mark.slow
def test_the_stored_results_are_what_pytorch_computes_now():
    pytest.importorskip("torch", reason="PyTorch is not installed")
    from pytorch.record import results

    fresh = results()
    with np.load(FILE) as stored:
        assert set(stored) == set(fresh), "run scripts/record-pytorch"
        for name, array in fresh.items():
            tolerance = 1e-4 if array.dtype.kind == "f" else 0
            np.testing.assert_allclose(stored[name], array, tolerance, tolerance, err_msg=name)
