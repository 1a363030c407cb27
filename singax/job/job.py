"""`Job`: a whole job, validated and immutable, and writing it back to a file."""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import yaml

from singax.base.files import InputFile, check_output, write_file
from singax.base.position import Position
from singax.data import DataSection
from singax.data.input_files import input_files
from singax.data.sources.synthetic import Declared
from singax.graph import Graph
from singax.graph.variables import MAIN_UPDATER
from singax.job.document import Table
from singax.job.opened_data import OpenedData
from singax.job.sections.cluster import ClusterSection
from singax.job.sections.net import write_net
from singax.job.sections.origin import Origin
from singax.job.sections.params import Rule
from singax.job.sections.predict import PredictSection
from singax.job.sections.train import TrainSection, dump
from singax.layers import Loss
from singax.updaters import Updater

OWN_FILE = "the job itself"
"""The role of the YAML or JSON file that a job was loaded from, among the files that it reads."""


@dataclass(frozen=True)
class Job:
    """A validated job, as `load_job` returns it: with its bases, overrides and variables applied.

    Attributes:
        data: The ``data`` section: the sources and transforms.
        net: The layers, as a flat graph.
        updater: The optimizer, with its learning rate schedule.
        train: The ``train`` section, with its keys as attributes, such as ``batch_size``.
        cluster: The ``cluster`` section: the devices and processes.
        predict: The ``predict`` section: a classifier's calibration and threshold.
        origin: For a job that was imported from Caffe or SINGA, how its names map to theirs.
        params: The rules that give settings to parameters by name and shape.
        document: The parsed file, which remembers the line of each key for error messages.
    """

    data: DataSection
    net: Graph
    updater: Updater
    train: TrainSection
    cluster: ClusterSection = field(default_factory=ClusterSection)
    name: str | None = None
    origin: Origin | None = None
    params: tuple[Rule, ...] = ()
    predict: PredictSection = field(default_factory=PredictSection)
    # Not an argument, so that `dataclasses.replace` drops it: it would describe another job.
    document: Table = field(default_factory=Table, init=False, compare=False, repr=False)
    # `dataclasses.replace` keeps this, so that a changed job cannot slip past `singax.job.trust`.
    _set_by_file: Mapping[tuple[str, ...], tuple[Any, Position]] = field(
        default_factory=dict, kw_only=True, compare=False, repr=False
    )
    # The files that were read to load the job, such as those that it extends.
    _files: tuple[InputFile, ...] = field(default=(), kw_only=True, compare=False, repr=False)
    # The data, if it was opened for a `$data` size, and the schema of the run it was loaded for.
    _opened: OpenedData = field(default_factory=OpenedData, kw_only=True, compare=False, repr=False)

    @property
    def label(self) -> str:
        """What the job's run folders are called: its name, or else that of its file."""
        position = self.document.position
        return self.name or (Path(position.file).stem if position else "run")

    @property
    def has_loss(self) -> bool:
        return bool(loss_names(self))

    @property
    def lacks_data(self) -> bool:
        """Whether the job only declares the shapes of its data, as an imported deploy net does."""
        return isinstance(self.data.train, Declared)

    def _repr_svg_(self) -> str:
        """The picture of the net that a notebook displays."""
        from singax.drawing.drawing import draw

        return draw(self).to_svg()

    def at(self, *keys: str) -> Position | None:
        """The file and line of a key, as in ``at("train", "seed")``, or of the section around it."""
        return locate(self.document, *keys)

    def to_dict(self) -> dict[str, Any]:
        """The job as plain dictionaries and lists, with defaults filled in and absolute paths."""
        return (
            ({"name": self.name} if self.name else {})
            | {
                "data": dump(self.data),
                "net": write_net(self.net),
                **({"params": [r.options.to_dict() for r in self.params]} if self.params else {}),
                "updater": dump(self.updater),
                "train": dump(self.train),
                "cluster": dump(self.cluster),
            }
            | ({"predict": dump(self.predict)} if self.predict != PredictSection() else {})
            | ({"origin": dump(self.origin)} if self.origin else {})
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file that loads as the same job: JSON if its suffix says so, else YAML.

        Initial weights that are held in memory go beside it, as ``NAME.init.safetensors``. The
        job's own YAML or JSON file may be replaced, but no other file that the job reads.
        """
        path, start = Path(path), self.train.init_from
        check_output(path, (file for file in job_files(self, path) if file[1] != OWN_FILE))
        if start and start.arrays is not None:
            file = path.absolute().with_suffix(".init.safetensors")
            arrays = {name: np.asarray(array, order="C") for name, array in start.arrays.items()}
            check_output(file, job_files(self, file))
            write_file(file, safetensors.numpy.save(arrays))
            start = start.model_copy(update={"path": file, "arrays": None})
            return replace(self, train=self.train.model_copy(update={"init_from": start})).save(
                path
            )
        text = json.dumps(self.to_dict(), indent=2) if path.suffix == ".json" else self.to_yaml()
        write_file(path, text)

    def to_yaml(self) -> str:
        return as_yaml(self.to_dict())


def loss_names(job: Job) -> tuple[str, ...]:
    """The names of a job's loss layers, in all phases."""
    return tuple(dict.fromkeys(node.name for node in job.net if isinstance(node.layer, Loss)))


def updaters_of(job: Job) -> dict[str, Updater]:
    """A job's main updater and those of its rules, by the key that `Parameter.updater` names."""
    others = {rule.key: rule.options.updater for rule in job.params if rule.options.updater}
    return {MAIN_UPDATER: job.updater, **others}


def job_files(job: Job, output: Path) -> Iterator[InputFile]:
    """The files that a job reads, or at least all of them that could be the file ``output``."""
    yield from job._files
    parts = {
        "the training data": job.data.train,
        "a part of the job's data": job.data,
        "the weights that the job starts from": job.train.init_from,
        "a file that the job reads": [
            job.train,
            job.updater,
            *(node.layer for node in job.net),
            *(rule.options for rule in job.params),
        ],
    }
    for role, part in parts.items():
        yield from ((file, role) for file in input_files(part, output))


def as_yaml(content: Mapping[str, Any], *, compact: bool = False) -> str:
    """A job's dictionary as YAML, one line to a layer; if ``compact``, also to a source or schedule."""
    shown = {k: _on_one_line(v) if k in ("net", "params") else v for k, v in content.items()}
    for name, section in content.items() if compact else ():
        if isinstance(section, dict):
            shown[name] = {key: _on_one_line(value) for key, value in section.items()}
    return yaml.dump(shown, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1e6)


def _on_one_line(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_on_one_line, value))
    return _OneLine(value) if isinstance(value, dict) else value


def locate(document: Table, *keys: str) -> Position | None:
    """The file and line of a nested key in a document, or of the nearest section around it."""
    position, value = document.position, document
    for key in keys:
        if not isinstance(value, Table) or key not in value:
            break
        position, value = value.at(key), value[key]
    return position


class _OneLine(dict[str, Any]):
    """A mapping that is written in YAML's flow style, on one line."""


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


_Dumper.add_representer(
    _OneLine, lambda dumper, data: dumper.represent_mapping("tag:yaml.org,2002:map", data, True)
)
_Dumper.add_multi_representer(str, lambda dumper, text: dumper.represent_str(str(text)))
