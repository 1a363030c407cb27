"""`Traced`: the graph and weights that `singax.trace` returns, and making a job of them."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from singax.base.errors import InputError
from singax.eager.layers.registered import parse_layer
from singax.eager.optimizers import Optimizer
from singax.graph import Graph, Node
from singax.graph.views import channels_first
from singax.inference import Run
from singax.inference.converted import save_model
from singax.job import Job, job_data
from singax.job.load import read_job
from singax.job.sections.train import InitFrom
from singax.layers import Layer, Loss, Metric, Permute

LossOrMetric = str | Mapping[str, Any] | Layer


@dataclass(frozen=True, repr=False)
class Traced:
    """An eager model as a graph with its weights: the result of `singax.trace`.

    ``singax.compile(traced.graph, traced.fields)`` gives its pure functions.

    Attributes:
        graph: The layers, named after the variables and attributes that hold them.
        params: The parameters by name, in the layouts of a job file.
        state: The running statistics by name.
        fields: The shape of one row of each input.
        outputs: The shape of one row of each output, by layer, apart from losses and metrics.
    """

    graph: Graph
    params: dict[str, np.ndarray]
    state: dict[str, np.ndarray]
    fields: dict[str, tuple[int, ...]]
    outputs: dict[str, tuple[int, ...]]

    def __repr__(self) -> str:
        return f"<Traced: {', '.join(dict.fromkeys(node.name for node in self.graph))}>"

    def job(
        self,
        data: Any,
        *,
        loss: LossOrMetric | None = None,
        metrics: Sequence[LossOrMetric] = (),
        **sections: Any,
    ) -> Job:
        """Make a job for `singax.train` that starts from the traced weights.

        Args:
            data: The job's ``data``. Its images may have their channels first or last.
            loss: For a model that returns none, a loss of its first output and the field ``y``.
            metrics: Metrics of the model's first output and the field ``y``.
            sections: ``train``, ``cluster``, ``name`` and ``updater``, which may be an optimizer.
        """
        if loss is None and not any(isinstance(node.layer, Loss) for node in self.graph):
            hint = 'let it return one, or pass for example loss="softmax_loss"'
            raise InputError("the model has no loss to train on", hint=hint)
        return self._job(data, loss, metrics, sections)

    def save(self, folder: str | os.PathLike[str], data: Any = None, **keys: Any) -> Run:
        """Write ``job.yaml`` and the weights, as `singax convert` does, and load that folder.

        The folder can predict and be exported. To train from it, also pass the arguments of `job`.
        """
        if data is None:
            labels = {"y": ()} if keys.get("loss") or keys.get("metrics") else {}
            data = {"train": {"type": "declared", "fields": {**labels, **self.fields}}}
        job = self._job(data, keys.pop("loss", None), keys.pop("metrics", ()), keys)
        save_model(Path(folder), job, self.params | self.state)
        return Run(folder)

    def _job(
        self,
        data: Any,
        loss: LossOrMetric | None,
        metrics: Sequence[LossOrMetric],
        sections: dict[str, Any],
    ) -> Job:
        if "net" in sections:
            raise InputError("the net is the traced one, and cannot be given")
        if isinstance(updater := sections.get("updater"), Optimizer):
            sections = sections | {"updater": updater.updater}
        graph = self.graph if loss is None else self._with_metric(self.graph, loss, "loss")
        for metric in [metrics] if isinstance(metrics, str) else metrics:
            graph = self._with_metric(graph, metric)
        job = read_job({"train": {"epochs": 1}, **sections, "data": data, "net": graph})
        if job.train.init_from:
            raise InputError("a traced model starts from its own weights, not from init_from")
        start = InitFrom(arrays=self.params | self.state)
        return read_job(
            job, {"net": self._with_channels_first_inputs(job), "train.init_from": start}
        )

    def _with_metric(self, graph: Graph, layer: LossOrMetric, name: str | None = None) -> Graph:
        """Append a loss or metric node that compares the model's first output with y."""
        if not isinstance(layer, Layer):
            keys = {"type": layer} if isinstance(layer, str) else dict(layer)
            name = keys.pop("name", name)
            layer = parse_layer(keys.pop("type", ""), **keys)
        name = name or layer.type_name
        if not isinstance(layer, Metric):
            raise InputError(f"{layer.type_name} is neither a loss nor a metric")
        if name in graph.by_name:
            raise InputError(f'the model has a "{name}" already', hint='give this one a "name" key')
        if not self.outputs:
            raise InputError(f"the model returns no prediction for {layer.type_name} to read")
        prediction, shape = next(iter(self.outputs.items()))
        inputs = (prediction, "y")[: layer.arity[1]]
        node = Node(name, layer, inputs, channels="first" if len(shape) > 2 else "last")
        return Graph((*graph, node))

    def _with_channels_first_inputs(self, job: Job) -> Graph:
        """The job's graph, with a permute in front of each field of channels-last images."""
        images = {name: shape for name, shape in self.fields.items() if len(shape) > 2}
        found = job_data(job).schema.fields if images else {}
        nodes = list(job.net)
        for name, shape in images.items():
            row = found[name].shape if name in found else shape
            if len(row) == len(shape) and row[0] != shape[0] == row[-1]:
                order = channels_first(len(row) + 1)
                permute = Node(f"{name}_first", Permute(order=order), (name,))
                nodes = [permute, *(_replace_input(node, name, permute.name) for node in nodes)]
        return Graph(tuple(nodes))


def _replace_input(node: Node, old: str, new: str) -> Node:
    return replace(node, inputs=tuple(new if name == old else name for name in node.inputs))
