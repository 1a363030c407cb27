"""The ``predict`` section of a job: how a classifier's outputs become probabilities and classes."""

from typing import Annotated, Literal, TypeAlias, get_args

from pydantic import BeforeValidator, Field

from singax.base.options import Name, Options

ThresholdMetric: TypeAlias = Literal["f1", "balanced_accuracy", "accuracy"]
THRESHOLD_METRICS: tuple[ThresholdMetric, ...] = get_args(ThresholdMetric)

_AS_TEXT = BeforeValidator(
    lambda value: str(value) if isinstance(value, int) else value,
    json_schema_input_type=str | int | bool,
)


class PredictSection(Options):
    """Calibration and the decision threshold of a classifier. They do not change its training."""

    calibrate: bool = False
    """Calibrate the probabilities by temperature scaling, fitted on the validation rows."""
    threshold: Annotated[float, Field(gt=0, lt=1)] | ThresholdMetric | None = None
    """The probability above which the positive class, or a label, is predicted; by default 0.5.
    The name of a metric chooses the threshold that is best for it on the validation rows.
    """
    positive: Annotated[Name, _AS_TEXT] | None = None
    """Which of two classes the threshold and the metrics are about; by default the second."""

    @property
    def fitted_keys(self) -> list[str]:
        """The keys whose values have to be fitted on the validation rows."""
        wanted = {"calibrate": self.calibrate, "threshold": isinstance(self.threshold, str)}
        return [key for key, fitted in wanted.items() if fitted]
