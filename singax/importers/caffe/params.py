"""Translating a Caffe layer's ``param`` blocks and fillers to the ``params`` of its job entries."""

import itertools
from dataclasses import dataclass, field
from typing import Any

from singax.base.errors import InputError
from singax.importers.builder import EmittedNode
from singax.importers.caffe.blobs import Blob, blobs_of
from singax.importers.caffe.fillers import initializer
from singax.importers.caffe.layer_context import LayerContext
from singax.importers.protobuf.message import Message
from singax.layers import INITIALIZERS, BatchNorm
from singax.layers.layer import Phase

_MULTIPLIERS = ("lr_mult", "decay_mult")


@dataclass
class _Owner:
    """The blob that first used a ``param`` name, which later blobs of that name share."""

    emitted: EmittedNode
    blob: Blob
    phase: Phase
    multipliers: dict[str, float] = field(default_factory=dict)

    def holds(self, emitted: EmittedNode, blob: Blob) -> bool:
        """Whether the owner is this blob of this node, in this phase or in an earlier one."""
        return (self.emitted.name, self.blob.name) == (emitted.name, blob.name)

    def apply_multipliers(self, ctx: LayerContext, spec: Message) -> None:
        """Set the owner's ``lr_mult`` and ``decay_mult``, which all who share it must agree on."""
        if ctx.phase != self.phase:
            spec.skip(*_MULTIPLIERS)
            return
        for key in filter(spec.has, _MULTIPLIERS):
            if self.multipliers.setdefault(key, spec[key]) != spec[key]:
                cause = f'its {key} differs from that of "{self.emitted.name}", which it shares'
                ctx.refuse(cause, spec, key)
        if self.multipliers.get("lr_mult") == 0:
            settings: dict[str, Any] = {"frozen": True}
        else:
            settings = {key: value for key, value in self.multipliers.items() if value != 1}
        own = _param_options(self.emitted, self.blob)
        for key in _MULTIPLIERS:
            own.pop(key, None)
        own.update(settings)


class ParamTranslator:
    """Translates the parameter settings of a Caffe net: fillers, multipliers and sharing.

    Blobs with the same ``param`` name are shared. The first layer to use a name, with the training
    phase first, owns the array.
    """

    def __init__(self) -> None:
        self._owners: dict[str, _Owner] = {}

    def add(self, ctx: LayerContext) -> None:
        """Write a translated layer's parameter settings into the entries that it emitted."""
        blobs = [
            (emitted, blob)
            for emitted in ctx.nodes
            if not emitted.node.share
            for blob in blobs_of(emitted.node, emitted.signature, ctx.transposed)
        ]
        specs = ctx.layer.param
        if len(specs) > len(blobs):
            cause = f"it has {len(specs)} param blocks for {len(blobs)} blob(s)"
            raise InputError(f"{ctx.subject}: {cause}", specs[len(blobs)].position)
        for (emitted, blob), spec in itertools.zip_longest(blobs, specs):
            if isinstance(emitted.node.layer, BatchNorm):
                self._add_statistic(ctx, emitted, blob, spec)
                continue
            owner = self._owner(ctx, emitted, blob, spec)
            if owner.holds(emitted, blob):
                _add_initializer(ctx, emitted, blob)
            else:
                _param_options(emitted, blob).update(_sharing_options(ctx, owner, blob, spec))
                # Caffe fills a blob before it shares it, so a wrong filler is an error here too.
                if filler := ctx.fillers.get(emitted.name, {}).get(blob.name):
                    initializer(filler, blob)
            if spec is not None:
                owner.apply_multipliers(ctx, spec)

    def _owner(
        self, ctx: LayerContext, emitted: EmittedNode, blob: Blob, spec: Message | None
    ) -> _Owner:
        own = _Owner(emitted, blob, ctx.phase)
        return self._owners.setdefault(spec.name, own) if spec and spec.name else own

    def _add_statistic(
        self, ctx: LayerContext, emitted: EmittedNode, blob: Blob, spec: Message | None
    ) -> None:
        """Handle the sharing of a batch-norm statistic. As in Caffe, its multipliers are ignored."""
        owner = self._owner(ctx, emitted, blob, spec)
        if spec is not None:
            spec.skip(*_MULTIPLIERS)
        if spec is not None and not owner.holds(emitted, blob):
            if (owner.blob, type(owner.emitted.node.layer)) != (blob, BatchNorm):
                ctx.refuse(f'"{spec.name}" is not the {blob.name} of a like layer', spec, "name")
            emitted.entry["share"] = owner.emitted.name


def _param_options(emitted: EmittedNode, blob: Blob) -> dict[str, Any]:
    """The mutable ``params`` options of one blob in an emitted entry, created if absent."""
    found: dict[str, Any] = emitted.entry.setdefault("params", {}).setdefault(blob.name, {})
    return found


def _add_initializer(ctx: LayerContext, emitted: EmittedNode, blob: Blob) -> None:
    """Write a blob's filler as its ``init`` option, unless that is the layer's default."""
    if (filler := ctx.fillers.get(emitted.name, {}).get(blob.name)) is None:
        return
    try:
        init = initializer(filler, blob)
        parsed = INITIALIZERS.parse(init)
    except ValueError as error:
        first = error.problems[0] if isinstance(error, InputError) else None
        cause = first.message if first else f"its {filler.type} filler has impossible values"
        ctx.refuse(cause, filler, "type", first.hint if first else None)
    if parsed != emitted.signature.parameters[blob.name].init:
        given = parsed.model_dump(mode="json", exclude_defaults=True)
        written = {"type": init["type"], **given} if given else init["type"]
        _param_options(emitted, blob)["init"] = written


def _sharing_options(ctx: LayerContext, owner: _Owner, blob: Blob, spec: Message) -> dict[str, Any]:
    """The options with which a blob uses its owner's array, as it is or transposed."""
    owned, share = owner.blob, {"share": f"{owner.emitted.name}.{owner.blob.name}"}
    if spec.share_mode == "PERMISSIVE" and owned.shape != blob.shape:
        ctx.refuse("sharing between blobs of different shapes is not supported", spec, "share_mode")
    if owned.shape == blob.shape:
        same_layout = (owned.order, owned.gates) == (blob.order, blob.gates)
        if same_layout and owned.singax_shape == blob.singax_shape:
            return share
        swapped = (*owned.singax_shape[:-2], *owned.singax_shape[-2:][::-1]) == blob.singax_shape
        ungrouped = all(len(b.split) < 4 or b.split[0] == 1 for b in (owned, blob))
        if len(blob.shape) == 1 and not (blob.gates or owned.gates):
            return share
        if swapped and ungrouped and not (blob.gates or owned.gates):
            return share | {"transpose": True}
    sizes = f"{list(blob.shape)} here and {list(owned.shape)} in {owner.emitted.name}"
    ctx.refuse(
        f'the shared "{spec.name}" must have one shape and meaning; it is {sizes}', spec, "name"
    )
