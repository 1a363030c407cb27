"""Tracing a net for export."""

from singax.inference.export.tracing import trace_net as portable_net

__all__ = ["portable_net"]
