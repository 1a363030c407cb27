"""How training ended, and the weights of the checkpoint that its results describe."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from singax.processes.group import ProcessGroup
from singax.runs.folder import RunFolder
from singax.runs.weights import choose_checkpoint


@dataclass(frozen=True)
class Summary:
    """How training ended.

    Attributes:
        step: The last step.
        metrics: By data set, the results of the checkpoint that `singax.load` picks.
        best_step: That checkpoint's step, where there is validation data.
        resumed_from: The step that this call of training went on from, if it resumed a run.
        stopped_early: Whether early stopping ended the run before its last step.
        calibration: That checkpoint's temperature and threshold, if the job has such settings.
    """

    step: int
    metrics: dict[str, dict[str, float]]
    best_step: int | None = None
    resumed_from: int | None = None
    stopped_early: bool = False
    calibration: dict[str, Any] | None = None


def chosen_weights(
    folder: RunFolder, group: ProcessGroup
) -> tuple[int, tuple[dict[str, np.ndarray], dict[str, np.ndarray]]]:
    """The step, parameters and statistics of the checkpoint that `singax.load` picks.

    The primary process reads them and broadcasts them to the others. Frozen parameters, which
    training has already, may be left out.
    """
    with group.propagate_errors():
        stored = choose_checkpoint(folder, frozen=False)[0] if group.is_primary else None
    step = group.broadcast(stored and stored.progress.step)
    params, statistics = map(group.broadcast_arrays, stored.weights() if stored else ({}, {}))
    return step, (params, statistics)
