"""Runs a prototxt in Caffe and singax, and compares blobs, gradients, statistics and exports."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path

import jax
import numpy as np

from compare_caffe.real import run_in_caffe
from singax.base.errors import InputError, Problems
from singax.compiler import Net
from singax.exporters.caffemodel import caffemodel_bytes
from singax.importers.caffe.net import translate_net
from singax.importers.caffe.prototxt import NetState, read_net
from singax.importers.caffe.schema import SCHEMA
from singax.importers.caffe.translator import PhaseNet
from singax.importers.caffe.weights import read_caffemodel
from singax.importers.request import ImportRequest
from singax.job.sections import net as net_section
from singax.job.sections.origin import Origin

IN_CAFFE = Path(__file__).with_name("nets_in_caffe.py")


@dataclass
class Case:
    """A test case: a prototxt, arrays for its inputs, and ``files`` to write in its ``{folder}``."""

    name: str
    text: str
    inputs: dict[str, np.ndarray]
    phase: str = "TRAIN"
    stages: tuple[str, ...] = ()
    files: dict[str, bytes] = field(default_factory=dict)

    @property
    def shapes(self):
        return {name: array.shape for name, array in self.inputs.items()}

    def write(self, parent):
        folder = parent / self.name.replace(" ", "_")
        folder.mkdir(exist_ok=True)
        (folder / "net.prototxt").write_text(self.text.replace("{folder}", str(folder)))
        (folder / "case.json").write_text(json.dumps({"phase": self.phase, "shapes": self.shapes}))
        np.savez(folder / "inputs.npz", **self.inputs)
        for name, content in self.files.items():
            (folder / name).write_bytes(content)
        return folder

    def translated(self, folder):
        problems, request = Problems(), ImportRequest(folder / "net.prototxt")
        net = read_net(SCHEMA.read_text(request.file, "NetParameter", problems), request, problems)
        phase_nets = {
            phase: PhaseNet(net.select(NetState(phase.upper(), stages=self.stages)), self.shapes)
            for phase in ("train", "test")
        }
        job = translate_net(phase_nets, request, problems)
        problems.check()
        graph = net_section.read_net(job.entries, {}, None, problems)
        problems.check()
        fields = {k: jax.ShapeDtypeStruct(shape, "float32") for k, shape in self.shapes.items()}
        return Net(graph, fields), Origin.model_validate(job.origin)


def compare(cases, parent):
    """Run the cases on both sides. Yields each one's name with its worst array, and that error."""
    folders, errors = [case.write(parent) for case in cases], []
    run_in_caffe(IN_CAFFE, "first", *folders)
    for case, folder in zip(cases, folders, strict=True):
        try:
            errors.append(_errors(case, folder))
        except InputError as error:
            errors.append({str(error): math.inf})
    run_in_caffe(IN_CAFFE, "again", *(f for f in folders if (f / "ours.caffemodel").exists()))
    for case, folder, found in zip(cases, folders, errors, strict=True):
        if (again := folder / "outputs_again.npz").exists():
            found |= _differences(np.load(again), np.load(folder / "outputs.npz"), "exported")
        elif (folder / "ours.caffemodel").exists():
            found["Caffe refuses the exported weights"] = math.inf
        worst = max(found, key=found.get)
        yield f"{case.name}: {len(found)} arrays, most apart: {worst}", found[worst]


def _errors(case, folder):
    if not (folder / "gradients.caffemodel").exists():
        return {"Caffe refuses the case": math.inf}
    net, origin = case.translated(folder)

    def stored(name, table):
        if not table:
            return {}
        arrays = read_caffemodel(folder / f"{name}.caffemodel", net, origin).arrays
        return {key: arrays[key] for key in table}

    params, state = stored("before", net.parameters), stored("before", _statistics(net))
    (folder / "ours.caffemodel").write_bytes(caffemodel_bytes(net, origin, params | state))
    blobs = dict(np.load(folder / "outputs.npz"))
    outputs, moved, gradients = _run(case, net, params, state, blobs)
    found = _differences(outputs, blobs, "output")
    found |= _differences(gradients[0], stored("gradients", net.parameters), "gradient")
    if "force_backward" in case.text:
        real = {k: v for k, v in gradients[1].items() if (case.inputs[k] % 1).any()}
        found |= _differences(real, np.load(folder / "input_gradients.npz"), "gradient")
    if case.phase == "TRAIN":
        found |= _differences(moved, stored("after", state), "statistic")
    return found


def _statistics(net):
    return [name for name, state in net.state.items() if not state.carry]


def _run(case, net, params, state, blobs):
    """Run a case in singax: its blobs in one program, and its gradients in a fully fused one."""
    phase, inputs = case.phase.lower(), {k: np.float32(v) for k, v in case.inputs.items()}
    metrics = net.metrics(phase)
    names = [name for name in blobs if name not in {*inputs, *metrics, "the objective"}]

    def both(params, inputs):
        outputs, new = net.apply(params, state, inputs, phase=phase, layers=names)
        (value, (moved, sums)), gradients = jax.value_and_grad(
            lambda params, inputs: net.loss(params, state, inputs, phase=phase), (0, 1), True
        )(params, inputs)
        return outputs | {"the objective": value}, moved if metrics else new, sums, gradients

    outputs, moved, sums, gradients = jax.device_get(jax.jit(both)(params, inputs))
    outputs |= {name: metrics[name].value(sums[name]) for name in metrics if name in blobs}
    return outputs, moved, gradients


def _differences(ours, theirs, what):
    return {f"{what} {name}": difference(ours[name], theirs[name]) for name in ours}


def difference(ours, theirs):
    """The largest absolute difference, relative to Caffe's largest value where that is above 1."""
    if np.shape(ours) != np.shape(theirs) or not np.isfinite(ours - theirs).all():
        return math.inf
    return float(np.abs(ours - theirs).max() / max(1, np.abs(theirs).max()))
