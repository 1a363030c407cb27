"""What `trace` gives, and the way from there to a job."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from singax.base.errors import InputError
from singax.eager.layers.registered import definition
from singax.eager.optimizers import Optimizer
from singax.graph import Graph, Node
from singax.graph.views import channels_first
from singax.inference import Run
from singax.inference.converted import save_model
from singax.job import Job, job_data
from singax.job.load import read_job
from singax.job.sections.train import InitFrom
from singax.layers import Layer, Loss, Metric, Permute

Judge = str | Mapping[str, Any] | Layer


@dataclass(frozen=True, repr=False)
class Traced:
    """A graph and its weights. ``singax.compile(traced.graph, traced.fields)`` gives its functions.

    Attributes:
        graph: The layers, named after the variables and attributes that hold them.
        params: The parameters by name, in the layouts of a job file.
        state: The statistics.
        fields: The shape of one row of each input.
        outputs: The same for what the model returns, by layer; losses and metrics aside.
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
        loss: Judge | None = None,
        metrics: Sequence[Judge] = (),
        **sections: Any,
    ) -> Job:
        """A job for `singax.train` that starts from the traced weights.

        Args:
            data: The job's ``data``. Its images may have their channels first or last.
            loss: For a model that returns none, a loss of its first output and the field ``y``.
            metrics: Metrics of the same two.
            sections: ``train``, ``cluster``, ``name`` and ``updater``, which may be an optimizer.
        """
        if loss is None and not any(isinstance(node.layer, Loss) for node in self.graph):
            hint = 'let it return one, or pass for example loss="softmax_loss"'
            raise InputError("the model has no loss to train on", hint=hint)
        return self._job(data, loss, metrics, sections)

    def save(self, folder: str | os.PathLike[str], data: Any = None, **keys: Any) -> Run:
        """Write ``job.yaml`` and the weights, as `singax convert` does, and load that folder.

        It predicts and exports as it is. To train, it needs the arguments of `job`.
        """
        if data is None:
            labels = {"y": ()} if keys.get("loss") or keys.get("metrics") else {}
            data = {"train": {"type": "declared", "fields": {**labels, **self.fields}}}
        job = self._job(data, keys.pop("loss", None), keys.pop("metrics", ()), keys)
        save_model(Path(folder), job, self.params | self.state)
        return Run(folder)

    def _job(
        self, data: Any, loss: Judge | None, metrics: Sequence[Judge], sections: dict[str, Any]
    ) -> Job:
        if "net" in sections:
            raise InputError("the net is the traced one, and cannot be given")
        if isinstance(updater := sections.get("updater"), Optimizer):
            sections = sections | {"updater": updater.updater}
        graph = self.graph if loss is None else self._judged(self.graph, loss, "loss")
        for metric in [metrics] if isinstance(metrics, str) else metrics:
            graph = self._judged(graph, metric)
        job = read_job({"train": {"epochs": 1}, **sections, "data": data, "net": graph})
        if job.train.init_from:
            raise InputError("a traced model starts from its own weights, not from init_from")
        start = InitFrom(arrays=self.params | self.state)
        return read_job(job, {"net": self._fitted(job), "train.init_from": start})

    def _judged(self, graph: Graph, judge: Judge, name: str | None = None) -> Graph:
        if not isinstance(judge, Layer):
            keys = {"type": judge} if isinstance(judge, str) else dict(judge)
            name = keys.pop("name", name)
            judge = definition(keys.pop("type", ""), **keys)
        name = name or judge.type_name
        if not isinstance(judge, Metric):
            raise InputError(f"{judge.type_name} is neither a loss nor a metric")
        if name in graph.by_name:
            raise InputError(f'the model has a "{name}" already', hint='give this one a "name" key')
        if not self.outputs:
            raise InputError(f"the model returns no prediction for {judge.type_name} to judge")
        prediction, shape = next(iter(self.outputs.items()))
        inputs = (prediction, "y")[: judge.arity[1]]
        node = Node(name, judge, inputs, channels="first" if len(shape) > 2 else "last")
        return Graph((*graph, node))

    def _fitted(self, job: Job) -> Graph:
        """The graph, behind a permute for each field of images that has its channels last."""
        images = {name: shape for name, shape in self.fields.items() if len(shape) > 2}
        found = job_data(job).schema.fields if images else {}
        nodes = list(job.net)
        for name, shape in images.items():
            row = found[name].shape if name in found else shape
            if len(row) == len(shape) and row[0] != shape[0] == row[-1]:
                order = channels_first(len(row) + 1)
                permute = Node(f"{name}_first", Permute(order=order), (name,))
                nodes = [permute, *(_reading(node, name, permute.name) for node in nodes)]
        return Graph(tuple(nodes))


def _reading(node: Node, old: str, new: str) -> Node:
    return replace(node, inputs=tuple(new if name == old else name for name in node.inputs))
