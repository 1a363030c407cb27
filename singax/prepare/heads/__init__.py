"""Heads: what each output of a net predicts, and how it becomes probabilities and classes."""

from singax.prepare.heads.head import Head, OutputKind, head_of, main_head

__all__ = ["Head", "OutputKind", "head_of", "main_head"]
