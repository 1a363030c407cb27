"""Writing a model as an ONNX file: translate its jaxpr, fuse operators and serialize the graph."""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

import singax.exporters.onnx.rules  # noqa: F401 (it registers the rules)
from singax.base.errors import InputError, import_extra
from singax.base.files import replacing, writing
from singax.base.version import __version__
from singax.exporters.onnx.fusion import fuse_operators
from singax.exporters.onnx.tensors import Body, Tensor, is_static, placeholder, topological_order
from singax.exporters.onnx.translation import translate
from singax.exporters.onnx.views import view
from singax.exporters.portable import Portable

OPSET, IR_VERSION = 18, 8
MAX_BYTES = 2**31 - 2**26
"""The most weight bytes kept in the ``.onnx`` file itself, which protobuf limits to 2 GiB."""
_MAX_INLINE_BYTES = 1024
_ALIGNMENT = 2**16


def write_onnx(model: Portable, path: Path) -> list[Path]:
    """Write a model as ONNX, with weights over 2 GiB in ``<name>.data``. Returns the paths."""
    onnx = import_extra("onnx", "onnx", "ONNX export")
    inputs = {name: placeholder(spec.shape, spec.dtype) for name, spec in model.inputs.items()}
    results = translate(model.jaxpr, map(view, inputs.values()), outermost=True)
    outputs = [result.full() for result in results]
    _check_supported(model, outputs)
    writer = _Writer(onnx, inputs, dict(zip(model.outputs, fuse_operators(outputs), strict=True)))
    proto = onnx.helper.make_model(
        writer.graph(model.name),
        opset_imports=[onnx.helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="singax",
        producer_version=__version__,
    )
    properties = {k: v if isinstance(v, str) else json.dumps(v) for k, v in model.metadata.items()}
    onnx.helper.set_model_props(proto, properties)
    large = sum(array.nbytes for array in writer.constants.values()) > MAX_BYTES
    paths = [path, path.with_name(f"{path.name}.data")] if large else [path]
    with writing(path), ExitStack() as stack:
        scratch = [stack.enter_context(replacing(each)) for each in paths]
        data = stack.enter_context(scratch[1].open("wb")) if large else None
        for name, array in writer.constants.items():
            if data and array.nbytes > _MAX_INLINE_BYTES:
                stored = _external(onnx, name, array, data, paths[1].name)
            else:
                stored = onnx.numpy_helper.from_array(array, name)
            proto.graph.initializer.append(stored)
        scratch[0].write_bytes(proto.SerializeToString())
    return paths


def _check_supported(model: Portable, outputs: Sequence[Tensor]) -> None:
    """Raise one `InputError` that lists every layer with an operation that ONNX lacks."""
    missing: dict[str, str] = {}
    for tensor in topological_order(outputs):
        if tensor.op == "Unsupported":
            missing.setdefault(tensor.scope or "", tensor.attributes["what"])
    hint = "export .stablehlo, or only the layers before it with --layer"
    if missing:
        raise InputError.of(
            model.problem(scope, f"ONNX export has no form for {what}", hint)
            for scope, what in missing.items()
        )


def _external(onnx: Any, name: str, array: np.ndarray, file: BinaryIO, location: str) -> Any:
    """Append an array to the external data file, and return the ``TensorProto`` that points at it."""
    file.write(bytes(-file.tell() % _ALIGNMENT))  # so that a runtime can map it into memory
    stored = onnx.TensorProto(name=name, dims=array.shape, data_location=onnx.TensorProto.EXTERNAL)
    stored.data_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    for key, value in {"location": location, "offset": file.tell(), "length": array.nbytes}.items():
        stored.external_data.add(key=key, value=str(value))
    file.write(np.ascontiguousarray(array).data)
    return stored


class _Writer:
    """Turns tensors into a ``GraphProto``, with equal nodes and constants written once.

    Each node goes in the outermost graph that can compute it, which hoists it out of loops.
    """

    def __init__(
        self, onnx: Any, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]
    ) -> None:
        self._helper, self._inputs, self._outputs = onnx.helper, inputs, outputs
        self._symbols = {
            str(size): (name, axis)
            for name, tensor in reversed(list(inputs.items()))
            for axis, size in enumerate(tensor.shape)
        }
        self.constants: dict[str, np.ndarray] = {}
        self._names = {tensor: name for name, tensor in inputs.items()}
        self._wanted = {tensor: name for name, tensor in reversed(list(outputs.items()))}
        self._taken, self._counts = {*inputs, *outputs}, Counter[str]()
        self._seen: dict[Any, str] = {}
        self._nodes: dict[Body | None, list[Any]] = defaultdict(list)
        tensors = list(topological_order(outputs.values()))
        self._bodies = [tensor.body for tensor in tensors if tensor.body]  # inner ones first
        self._loop_bodies: dict[Tensor, set[Body]] = defaultdict(set)
        for body in self._bodies:
            for tensor in body.inputs:
                self._names[tensor], self._loop_bodies[tensor] = self._unique_name("turn"), {body}
        for tensor in tensors:
            if tensor not in self._names:
                self._add(tensor)

    def graph(self, name: str) -> Any:
        return self._graph(name, None, self._inputs, self._outputs)

    def _add(self, tensor: Tensor) -> None:
        loop_bodies = {body for read in tensor.reads for body in self._loop_bodies[read]} - {
            tensor.body
        }
        self._loop_bodies.update(
            (each, set(filter(None, loop_bodies))) for each in (tensor, *tensor.parts)
        )
        if tensor.value is not None:
            digest = hashlib.sha256(np.ascontiguousarray(tensor.value).data).digest()
            key: Any = tensor.shape, tensor.dtype, digest
        elif tensor.parts:
            key = tensor
        else:
            key = tensor.op, *map(self._names.get, tensor.inputs), *tensor.attributes.items()
        if key not in self._seen:
            self._seen[key] = self._new(tensor)
        self._names[tensor] = self._seen[key]

    def _new(self, tensor: Tensor) -> str:
        name = self._unique_name(f"{tensor.scope}/{tensor.op}" if tensor.scope else tensor.op)
        if tensor.value is not None:
            self.constants[name] = tensor.value
            return name
        results = [self._wanted.get(tensor, name)]
        if tensor.parts:
            results = [self._wanted.get(part) or self._unique_name(name) for part in tensor.parts]
            self._names.update(zip(tensor.parts, results, strict=True))
        op, reads = tensor.op, [self._names[x] for x in tensor.inputs]
        attributes = {key: self._attribute(value, name) for key, value in tensor.attributes.items()}
        if op == "Symbol":
            source, axis = self._symbols[attributes["name"]]
            op, reads, attributes = "Shape", [source], {"start": axis, "end": axis + 1}
        graph_of_node = next(
            (body for body in self._bodies if body in self._loop_bodies[tensor]), None
        )
        self._nodes[graph_of_node].append(
            self._helper.make_node(op, reads, results, name, **attributes)
        )
        return results[0]

    def _attribute(self, value: Any, owner: str) -> Any:
        if isinstance(value, np.dtype):
            return self._helper.np_dtype_to_tensor_dtype(value)
        if not isinstance(value, Body):
            return value
        made, outputs = {name for n in self._nodes[value] for name in n.output}, {}
        for tensor in value.outputs:
            own = self._names[tensor] in made and self._names[tensor] not in outputs
            outputs[self._names[tensor] if own else self._unique_name("turn")] = tensor
        return self._graph(owner, value, {self._names[x]: x for x in value.inputs}, outputs)

    def _graph(
        self,
        name: str,
        body: Body | None,
        inputs: Mapping[str, Tensor],
        outputs: Mapping[str, Tensor],
    ) -> Any:
        sources = {output: self._names[tensor] for output, tensor in outputs.items()}
        copies = [
            self._helper.make_node("Identity", [v], [k]) for k, v in sources.items() if k != v
        ]
        ends = ([self._value_info(*pair) for pair in side.items()] for side in (inputs, outputs))
        return self._helper.make_graph(self._nodes[body] + copies, name, *ends)

    def _value_info(self, name: str, tensor: Tensor) -> Any:
        shape = [int(size) if is_static([size]) else str(size) for size in tensor.shape]
        dtype = self._helper.np_dtype_to_tensor_dtype(tensor.dtype)
        return self._helper.make_tensor_value_info(name, dtype, shape)

    def _unique_name(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            self._counts[stem] += 1
            name = f"{stem}_{self._counts[stem]}"
        self._taken.add(name)
        return name
