"""A net as a Flax module."""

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
from singax.job import Job, build_net, job_data
from singax.job.load import JobLike, read_job
from singax.layers.layer import Arrays, Phase
from singax.runs.folder import RunFolder


class Frozen(nnx.Variable[Array]):
    """A parameter that the job freezes. It is no `nnx.Param`, so optimizers pass it over."""


class Model(nnx.Module):
    """A net as an NNX module, on the same kernels. It starts in training mode, as Flax's do.

    Args:
        source: A `Net`, a job (anything that `read_job` takes), or a trained `Run` or its folder.
        rngs: Its ``params`` stream draws the first weights, unless the source is trained, and its
            ``dropout`` stream, or else the same one, feeds the layers that draw random numbers.

    Attributes:
        net: The pure functions.
        params: By stored name, an `nnx.Param` or a `Frozen`.
        statistics: By stored name, an `nnx.BatchStat`.
        deterministic: Set by `eval` and cleared by `train`: whether the test phase runs.
    """

    def __init__(self, source: Net | Run | JobLike, *, rngs: nnx.Rngs) -> None:
        if isinstance(source, str | os.PathLike) and RunFolder(source).exists:
            source = Run(source)
        self.net, self._transform = _compiled(source)
        trained = (source.params, source.state) if isinstance(source, Run) else None
        # Copies, so that a step which donates the module's arrays leaves the run's alone.
        params, state = jax.tree.map(jnp.array, trained) or self.net.init(_stream(rngs, "params")())
        kinds = {k: Frozen if p.frozen else nnx.Param for k, p in self.net.parameters.items()}
        self.params = nnx.data({name: kinds[name](array) for name, array in params.items()})
        self.statistics = nnx.data({name: nnx.BatchStat(array) for name, array in state.items()})
        self.rngs = _stream(rngs, "dropout", "params").fork()
        self.deterministic = False

    def __call__(self, *inputs: Any, layer: str | None = None) -> Array:
        """The output of ``layer``, by default the first prediction, such as a classifier's logits.

        ``inputs`` are the data fields that it depends on, in the order that the data has them.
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
        """The outputs of ``layers`` by name, as from `Net.apply`. Training moves the statistics."""
        outputs, state = self.net.apply(
            *self.weights(), batch, phase=self._phase, key=self._key(), layers=layers
        )
        if not self.deterministic:
            for name, variable in self.statistics.items():
                variable[...] = state[name]
        return outputs

    def loss(self, batch: Arrays) -> Array:
        """The weighted sum of the net's own losses."""
        sums = self.outputs(batch, list(self.net.metrics(self._phase)))
        return self.net.objective(sums, self._phase)

    def preprocess(self, batch: Arrays) -> Arrays:
        """A batch after the job's transforms, of which the random ones act in training mode."""
        return self._transform(batch, key=self._key(), training=not self.deterministic)

    def weights(self) -> tuple[dict[str, Array], dict[str, Array]]:
        """The ``params`` and ``state`` that `Net`'s functions take."""
        params, state = ({k: v[...] for k, v in d.items()} for d in (self.params, self.statistics))
        return params, state

    def set_view(self, deterministic: bool | None = None) -> None:
        """What `nnx.view` calls."""
        if deterministic is not None:
            self.deterministic = deterministic

    @property
    def _phase(self) -> Phase:
        return "test" if self.deterministic else "train"

    def _key(self) -> Array:
        """Evaluation changes nothing, so it also works on a module that a transform closes over."""
        return jax.random.key(0) if self.deterministic else self.rngs()


def _stream(rngs: nnx.Rngs, *names: str) -> nnx.RngStream:
    for name in names if isinstance(rngs, nnx.Rngs) else ():
        with suppress(KeyError):
            return rngs[name]
    raise InputError(f"rngs has no {names[0]} stream", hint="pass rngs=nnx.Rngs(0)")


def _compiled(source: Net | Run | JobLike) -> tuple[Net, Callable[..., Arrays]]:
    if isinstance(source, Graph):
        raise InputError("a graph has no data", hint="pass singax.compile(graph, fields=...)")
    if isinstance(source, Net):
        return source, _untransformed
    if isinstance(source, Run):
        return source.net, partial(augment, source.job.data, source.schema)
    job: Job = read_job(source)
    schema = job_data(job).schema
    net = build_net(job, schema)
    return net, partial(augment, job.data, schema)


def _untransformed(batch: Arrays, **_: Any) -> Arrays:
    return dict(batch)
