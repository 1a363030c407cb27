"""The immutable graph of a net: its nodes, its wiring in each phase, and shape inference."""

from singax.graph.graph import Graph
from singax.graph.node import Node, ParamOptions
from singax.graph.wiring import select_phase

__all__ = ["Graph", "Node", "ParamOptions", "select_phase"]
