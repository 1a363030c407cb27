"""Wrapping a singax net as a Flax NNX module."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from singax.base.errors import InputError
from singax.compiler import Net
from singax.data import augment
from singax.graph import Graph
from singax.inference import Run
from singax.job import build_net, job_data
from singax.job.load import JobLike, read_job
from singax.layers.layer import Arrays, Phase
from singax.runs.folder import RunFolder


class Frozen(nnx.Variable[Array]):
    """A parameter that the job freezes. It is not an `nnx.Param`, so optimizers skip it."""


class Model(nnx.Module):
    """A singax net as a Flax NNX module, with singax's kernels. It starts in training mode.

    Args:
        source: A `Net`, a job or its file, or a trained `Run` or its folder.
        rngs: Its ``params`` stream draws the initial weights, unless the source is trained, and its
            ``dropout`` stream, or else the same one, feeds the layers that draw random numbers.

    Attributes:
        net: The net's pure functions.
        params: The parameters by name, each an `nnx.Param` or a `Frozen`.
        statistics: Non-trainable state by name, such as batch norm's, each an `nnx.BatchStat`.
        deterministic: Whether the net runs its test phase. `eval` sets it and `train` clears it.
    """

    def __init__(self, source: Net | Run | JobLike, *, rngs: nnx.Rngs) -> None:
        if isinstance(source, str | os.PathLike) and RunFolder(source).exists:
            source = Run(source)
        self.net, self._transform = _net_and_transform(source)
        if isinstance(source, Run):
            # Copies, so that a step which donates the module's arrays leaves the run's alone.
            params, state = jax.tree.map(jnp.array, (source.params, source.state))
        else:
            params, state = self.net.init(_stream(rngs, "params")())
        kinds = {k: Frozen if p.frozen else nnx.Param for k, p in self.net.parameters.items()}
        self.params = nnx.data({name: kinds[name](array) for name, array in params.items()})
        self.statistics = nnx.data({name: nnx.BatchStat(array) for name, array in state.items()})
        self.rngs = _stream(rngs, "dropout", "params").fork()
        self.deterministic = False

    def __call__(self, *inputs: Any, layer: str | None = None) -> Array:
        """Compute one output: by default the first prediction, such as a classifier's logits.

        Args:
            inputs: The data fields that the output depends on, in the order that the data has them.
            layer: The name of another layer to compute.
        """
        names = [layer] if layer else self.net.predictions(self._phase)[:1]
        if not names:
            raise InputError("the net has no layer to predict with", hint="name one with layer=")
        read = self.net.optimized_graph(self._phase, names).fields
        fields = [name for name in self.net.fields if name in read]
        if len(inputs) != len(fields) or any(isinstance(x, Mapping) for x in inputs):
            raise InputError(
                f'"{names[0]}" takes {len(fields)} array(s): {", ".join(fields)}',
                hint="model.outputs takes a dictionary of fields",
            )
        return self.outputs(dict(zip(fields, inputs, strict=True)), names)[names[0]]

    def outputs(self, batch: Arrays, layers: Sequence[str] | None = None) -> dict[str, Any]:
        """Compute several layers' outputs by name from a dictionary of fields, as `Net.apply` does.

        In training mode this also updates ``statistics``.
        """
        outputs, state = self.net.apply(
            *self.weights(), batch, phase=self._phase, key=self._key(), layers=layers
        )
        if not self.deterministic:
            for name, variable in self.statistics.items():
                variable[...] = state[name]
        return outputs

    def loss(self, batch: Arrays) -> Array:
        """The weighted sum of the net's own losses on a batch, as a scalar."""
        sums = self.outputs(batch, list(self.net.metrics(self._phase)))
        return self.net.objective(sums, self._phase)

    def preprocess(self, batch: Arrays) -> Arrays:
        """Apply the job's transforms to a batch. Random augmentation acts only in training mode."""
        return self._transform(batch, key=self._key(), training=not self.deterministic)

    def weights(self) -> tuple[dict[str, Array], dict[str, Array]]:
        """The module's arrays as the pair ``(params, state)`` that `Net`'s functions take."""
        params, state = ({k: v[...] for k, v in d.items()} for d in (self.params, self.statistics))
        return params, state

    def set_view(self, deterministic: bool | None = None) -> None:
        """Switch between training and evaluation mode; `nnx.view` calls this."""
        if deterministic is not None:
            self.deterministic = deterministic

    @property
    def _phase(self) -> Phase:
        return "test" if self.deterministic else "train"

    def _key(self) -> Array:
        """The next random key. Evaluation uses a fixed one, so that it mutates nothing under jit."""
        return jax.random.key(0) if self.deterministic else self.rngs()


def _stream(rngs: nnx.Rngs, *names: str) -> nnx.RngStream:
    """The first of the named random streams that ``rngs`` has."""
    if isinstance(rngs, nnx.Rngs):
        for name in names:
            with suppress(KeyError):
                return rngs[name]
    raise InputError(f"rngs has no {names[0]} stream", hint="pass rngs=nnx.Rngs(0)")


def _net_and_transform(source: Net | Run | JobLike) -> tuple[Net, Callable[..., Arrays]]:
    """The net of a `Model`'s source, and the function that applies its data transforms."""
    if isinstance(source, Graph):
        raise InputError("a graph has no data", hint="pass singax.compile(graph, fields=...)")
    if isinstance(source, Net):
        return source, _no_transform
    if isinstance(source, Run):
        return source.net, partial(augment, source.job.data, source.schema)
    job = read_job(source)
    schema = job_data(job).schema
    return build_net(job, schema), partial(augment, job.data, schema)


def _no_transform(batch: Arrays, **_: Any) -> Arrays:
    return dict(batch)
