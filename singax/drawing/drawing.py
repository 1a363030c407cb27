"""`singax.draw`: a net's graph as an SVG picture or as node-link JSON."""

import json
import os
from pathlib import Path
from typing import Any

from singax.base.errors import InputError, suggest
from singax.base.files import display_path, write_file
from singax.compiler import Net
from singax.drawing.diagram import Box, Frame, fold, net_boxes
from singax.drawing.svg import PARTITION_COLOURS, to_svg
from singax.job import Job, build_net
from singax.job.load import JobLike
from singax.layers.layer import PHASES, Phase
from singax.loading import load_for_inspection, load_job
from singax.runs.outputs import check_safe_output

FORMAT = 1
MAX_DEPTH = 16
_DEFAULT_MAX_BOXES = 32


class Drawing:
    """A drawing of a net's graph in one phase, as `draw` returns it. A notebook shows it as SVG."""

    def __init__(
        self, net: Net, name: str, phase: Phase, depth: int | None, job: Job | None = None
    ) -> None:
        if phase not in PHASES:
            raise InputError(f'there is no phase "{phase}"', hint=suggest(phase, PHASES))
        if depth is not None and depth < 0:
            raise InputError(f"the depth should be 0 or more, not {depth}")
        self._name, self._phase, self._boxes = name, phase, net_boxes(net, phase)
        self._depth = None if depth is None else min(depth, MAX_DEPTH)
        self._jobs = [job] if job else []

    def to_svg(self) -> str:
        """The drawing as a self-contained SVG document, without scripts."""
        layers = sum(box.kind != "field" for box in self._boxes)
        parameters = sum(box.parameters for box in self._boxes)
        noun = "layer" if layers == 1 else "layers"
        subtitle = f"{layers:,} {noun}, {parameters:,} parameters"
        return to_svg(self._svg_frame(), self._name, subtitle)

    def to_dict(self) -> dict[str, Any]:
        """The graph in the node-link JSON format of D3 and NetworkX."""
        boxes = self._boxes if self._depth is None else list(fold(self._boxes, self._depth).boxes())
        return {
            "directed": True,
            "multigraph": False,
            "graph": {"format": FORMAT, "name": self._name, "phase": self._phase},
            "nodes": list(map(_json_node, boxes)),
            "links": [{"source": name, "target": box.id} for box in boxes for name in box.inputs],
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the drawing as an ``.svg`` or a ``.json`` file, by the path's suffix."""
        path = Path(path)
        check_suffix(path)
        check_safe_output(path, self._jobs)
        if path.suffix.lower() == ".svg":
            text = self.to_svg()
        else:
            text = json.dumps(self.to_dict(), indent=1) + "\n"
        write_file(path, text)

    def _repr_svg_(self) -> str:
        return self.to_svg()

    def _svg_frame(self) -> Frame:
        """Fold the blocks to the chosen depth, or by default as deep as keeps the picture small."""
        if self._depth is not None:
            return fold(self._boxes, self._depth)
        shown = fold(self._boxes, 0)
        for depth in range(1, MAX_DEPTH + 1):
            if len(list((opened := fold(self._boxes, depth)).boxes())) > _DEFAULT_MAX_BOXES:
                break
            shown = opened
        return shown


def draw(source: JobLike | Net, *, phase: Phase = "train", depth: int | None = None) -> Drawing:
    """Draw the graph of a job or a net, with its shapes, blocks, partitions and stages.

    Args:
        depth: How many levels of blocks are open. By default a picture opens as many as leave it
            small, and the JSON opens all.
    """
    if isinstance(source, Net):
        return Drawing(source, "net", phase, depth)
    job = load_for_inspection(source) if isinstance(source, str | os.PathLike) else load_job(source)
    position = job.document.position
    name = job.name or (Path(position.file).stem if position else "net")
    return Drawing(build_net(job, job._opened.run_schema(job.data)), name, phase, depth, job)


def check_suffix(path: Path) -> None:
    """Refuse an output path that is neither ``.svg`` nor ``.json``."""
    if path.suffix.lower() not in (".svg", ".json"):
        raise InputError(f"{display_path(path)}: a drawing is written as .svg or .json")


def _json_node(box: Box) -> dict[str, Any]:
    node: dict[str, Any] = {"id": box.id, "kind": box.kind, "shapes": list(map(list, box.shapes))}
    if box.partition is None:
        return node
    if box.kind == "block":
        node["layers"] = len(box.layers)
    else:
        node |= {"type": box.layers[0], "options": dict(box.options)}
    return node | {
        "parameters": box.parameters,
        "shares": list(box.shares),
        "partition": box.partition,
        "stages": list(box.stages),
        "color": PARTITION_COLOURS[box.partition][0],
    }
