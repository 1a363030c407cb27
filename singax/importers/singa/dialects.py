"""Reading a SINGA job file, and upgrading its two earlier dialects to the syntax of SINGA 0.3."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from singax.base.errors import InputError, Problems
from singax.importers.protobuf.message import Message
from singax.importers.protobuf.text_format import read_entries
from singax.importers.request import ImportRequest
from singax.importers.singa.schema import SCHEMA, lookup_enum, read_enum

# The SINGA 0.3 name of each field, with dots for nested blocks, and its earlier names.
_JOB = {
    "disp_freq": "display_frequency",
    "disp_after": "display_after display_after_steps",
    "test_freq": "test_frequency",
    "test_after": "test_after_steps",
    "validate_steps": "validation_steps valid_steps",
    "validate_freq": "validation_frequency valid_freq",
    "validate_after": "validation_after validation_after_steps valid_after",
    "checkpoint_freq": "checkpoint_frequency",
    "checkpoint_after": "checkpoint_after_steps",
    "checkpoint_path": "checkpoint",
    "train_one_batch.alg": "alg",
    "train_one_batch.cd_conf": "cd_conf",
}
SCHEDULE_BLOCKS = {
    "kFixedStep": "fixedstep_conf",
    "kStep": "step_conf",
    "kLinear": "linear_conf",
    "kExponential": "exponential_conf",
    "kInverse": "inverse_conf",
    "kInverseT": "inverset_conf",
    "kInverse_t": "inverset_conf",
}
_UPDATER = {
    "learning_rate.type": "lr_change learning_rate_change_method",
    "learning_rate.base_lr": "base_lr base_learning_rate",
    "rmsprop_conf.rho": "rho",
    **{f"learning_rate.{block}": block for block in SCHEDULE_BLOCKS.values()},
}
_SCHEDULE = {
    "change_freq": "learning_rate_change_frequency",
    "final_lr": "final_learning_rate",
    **{name: name for name in ("gamma", "pow", "step", "step_lr")},
}
_BLOCKS = "mnist rgbimage convolution dropout lrn pooling relu tanh softmaxloss concate slice split"
_LAYER = {
    **{f"{kind}_conf": f"{kind}_param" for kind in _BLOCKS.split()},
    "innerproduct_conf": "inner_product_param",
    "sharddata_conf": "data_param lmdbdata_conf",
    "rbm_conf": "rbmvis_conf rbmhid_conf",
    "location": "locationid partition_id",
    "prefetch_conf.sublayers": "sublayers",
}
_IN_BLOCKS = {
    "concate_conf": {"concate_dim": "concate_dimension", "num_concates": "concate_num"},
    "slice_conf": {"slice_dim": "slice_dimension", "num_slices": "slice_num"},
    "rbm_conf": {"hdim": "num_output hid_dim"},
}
_PARAM = {
    "init.type": "init_method",
    **{f"init.{name}": name for name in ("value", "mean", "std", "low", "high")},
    "lr_scale": "learning_rate_multiplier",
    "wd_scale": "weight_decay_multiplier",
}
_PARTITION_TYPES = {"kDataPartition": 0, "kLayerPartition": 1, "kNone": -1}


def read_job(request: ImportRequest, problems: Problems) -> tuple[Message, bool]:
    """Read a SINGA job and its cluster. Returns it in 0.3's syntax, and whether it was upgraded."""
    job = SCHEMA.read_text(request.file, "Job", problems)
    if any(entry.name.startswith(("nworker", "nserver")) for entry in job.unknown):
        hint = f"give the model file, and this one as --cluster {request.file.name}"
        raise InputError("this is only the cluster half of a SINGA job", job.position, hint=hint)
    for model, _ in job.pop("model"):
        job.unknown += model.unknown
        for name in model.given():
            _move(model, name, job, name, problems)
    if not job.neuralnet.layer:
        job.skip(*job.given() or ["name"])
        job.report_unread(problems)
        raise InputError("the job has no neuralnet with layers", job.at("neuralnet"))
    early_dialect = not job.has("train_one_batch")
    if request.cluster:
        if job.pop("cluster"):
            request.note(f"{request.cluster.name} takes the place of the job's own cluster")
        cluster = _read_cluster(request.cluster, problems)
        job.put("cluster", cluster, cluster.position)
    _rename(job, _JOB, problems)
    _upgrade_updater(job.updater, problems)
    _upgrade_net(job.neuralnet, problems)
    return job, early_dialect


def _read_cluster(path: Path, problems: Problems) -> Message:
    """Read a ``--cluster`` file, whose fields are bare or within ``cluster { }``."""
    if [entry.name for entry in read_entries(path)] == ["cluster"]:
        found: Message = SCHEMA.read_text(path, "Job", problems).cluster
        return found
    return SCHEMA.read_text(path, "Cluster", problems)


def _move(source: Message, old: str, target: Message, new: str, problems: Problems) -> None:
    """Move a field's values to another name or message, and report it if both are set."""
    values = source.pop(old)
    if target.has(new):
        detail = f"the other is at {target.at(new)}"
        problems.add(f'"{old}" and "{new}" say the same thing', values[0][1], detail=detail)
        return
    for value, at in values:
        target.put(new, value, at)


def _rename(message: Message, names: Mapping[str, str], problems: Problems) -> None:
    """Move each field that is set under an earlier name to its current, possibly nested, one."""
    for new, earlier in names.items():
        for old in filter(message.has, earlier.split()):
            *blocks, name = new.split(".")
            target = message
            for block in blocks:
                target = target.child(block)
            _move(message, old, target, name, problems)


def _upgrade_updater(updater: Message, problems: Problems) -> None:
    _rename(updater, _UPDATER, problems)
    block = lookup_enum(updater.learning_rate.type, SCHEDULE_BLOCKS) or "step_conf"
    _rename(updater, {f"learning_rate.{block}.{k}": old for k, old in _SCHEDULE.items()}, problems)


def _upgrade_net(net: Message, problems: Problems) -> None:
    _upgrade_partition(net, problems)
    layers = [inner for layer, _ in net.pop("layer") for inner in _upgrade_layer(layer, problems)]
    for layer in layers:
        net.put("layer", layer, layer.position)


def _upgrade_partition(message: Message, problems: Problems) -> None:
    if message.has("partition_type"):
        with problems.gather():
            dim = read_enum(message, "partition_type", _PARTITION_TYPES)
            message.put("partition_dim", dim, message.at("partition_type"))


def _upgrade_layer(layer: Message, problems: Problems) -> Iterator[Message]:
    """Upgrade a layer's field names and yield it, after its sublayers if it is a prefetcher."""
    _rename(layer, _LAYER, problems)
    _upgrade_partition(layer, problems)
    for block, names in _IN_BLOCKS.items():
        if layer.has(block):
            _rename(layer.child(block), names, problems)
    for param, at in layer.pop("param"):
        _rename(param, _PARAM, problems)
        layer.put("param", param, at)
    for inner, _ in layer.prefetch_conf.pop("sublayers"):
        for rule in ("include", "exclude"):
            for index, phase in enumerate(layer[rule]):
                inner.put(rule, phase, layer.at(rule, index))
        layer.put("srclayers", inner.name, inner.position)
        yield from _upgrade_layer(inner, problems)
    yield layer
