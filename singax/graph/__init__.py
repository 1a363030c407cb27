"""Nets as data: nodes, edges, phases and shapes."""

from singax.graph.graph import Graph
from singax.graph.node import Node, ParamOptions
from singax.graph.wiring import select_phase

__all__ = ["Graph", "Node", "ParamOptions", "select_phase"]
