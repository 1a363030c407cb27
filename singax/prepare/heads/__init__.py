"""Heads: what each output of a net predicts, and how it becomes probabilities and classes."""

from singax.prepare.heads.calibration import Calibration, ValidationFit, describe_calibration
from singax.prepare.heads.head import Head, OutputKind, head_of, main_head
from singax.prepare.heads.supervised import Supervised, class_names, label_names, supervised_output

__all__ = [
    "Calibration",
    "Head",
    "OutputKind",
    "Supervised",
    "ValidationFit",
    "class_names",
    "describe_calibration",
    "head_of",
    "label_names",
    "main_head",
    "supervised_output",
]
