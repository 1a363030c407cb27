"""A layer's ``param`` blocks and fillers, as the ``params`` of its entries."""

import itertools
from dataclasses import dataclass, field
from typing import Any

from singax.base.errors import InputError
from singax.importers.caffe.blobs import Blob, blobs_of
from singax.importers.caffe.fillers import initializer
from singax.importers.caffe.layer_context import Piece, Site
from singax.importers.protobuf import Message
from singax.layers import INITIALIZERS, BatchNorm
from singax.layers.layer import Phase

_MULTIPLIERS = ("lr_mult", "decay_mult")


@dataclass
class _Owner:
    piece: Piece
    blob: Blob
    phase: Phase
    multipliers: dict[str, float] = field(default_factory=dict)

    def holds(self, piece: Piece, blob: Blob) -> bool:
        """Whether it is this blob, in this phase or in an earlier one."""
        return (self.piece.node.name, self.blob.name) == (piece.node.name, blob.name)

    def settle(self, site: Site, spec: Message) -> None:
        """Take the multipliers that ``spec`` gives. Any sharer may give them, but all alike."""
        if site.phase != self.phase:
            spec.skip(*_MULTIPLIERS)
            return
        for key in filter(spec.has, _MULTIPLIERS):
            if self.multipliers.setdefault(key, spec[key]) != spec[key]:
                cause = f'its {key} differs from that of "{self.piece.node.name}", which it shares'
                site.refuse(cause, spec, key)
        if self.multipliers.get("lr_mult") == 0:
            settings: dict[str, Any] = {"frozen": True}
        else:
            settings = {key: value for key, value in self.multipliers.items() if value != 1}
        own = _settings(self.piece, self.blob)
        for key in _MULTIPLIERS:
            own.pop(key, None)
        own.update(settings)


class Params:
    """The named parameters of a net. The first layer to give a name, training first, is the owner."""

    def __init__(self) -> None:
        self._owners: dict[str, _Owner] = {}

    def add(self, site: Site) -> None:
        """Write the settings into the entries of a translated layer."""
        blobs = [
            (piece, blob)
            for piece in site.pieces
            if not piece.node.share
            for blob in blobs_of(piece.node, piece.signature, piece.transposed)
        ]
        specs = site.layer.param
        if len(specs) > len(blobs):
            cause = f"it has {len(specs)} param blocks for {len(blobs)} blob(s)"
            raise InputError(f"{site.subject}: {cause}", specs[len(blobs)].position)
        for (piece, blob), spec in itertools.zip_longest(blobs, specs):
            if isinstance(piece.node.layer, BatchNorm):
                self._statistic(site, piece, blob, spec)
                continue
            owner = self._owner(site, piece, blob, spec)
            if owner.holds(piece, blob):
                _start(site, piece, blob)
            else:
                _settings(piece, blob).update(_shared(site, owner, blob, spec))
                if blob.name in piece.fillers:
                    initializer(piece.fillers[blob.name], blob)  # Caffe fills it, then shares.
            if spec is not None:
                owner.settle(site, spec)

    def _owner(self, site: Site, piece: Piece, blob: Blob, spec: Message | None) -> _Owner:
        own = _Owner(piece, blob, site.phase)
        return self._owners.setdefault(spec.name, own) if spec and spec.name else own

    def _statistic(self, site: Site, piece: Piece, blob: Blob, spec: Message | None) -> None:
        """Caffe never applies a rate to these, whatever the file says."""
        owner = self._owner(site, piece, blob, spec)
        if spec is not None:
            spec.skip(*_MULTIPLIERS)
        if spec is not None and not owner.holds(piece, blob):
            if (owner.blob, type(owner.piece.node.layer)) != (blob, BatchNorm):
                site.refuse(f'"{spec.name}" is not the {blob.name} of a like layer', spec, "name")
            piece.entry["share"] = owner.piece.node.name


def _settings(piece: Piece, blob: Blob) -> dict[str, Any]:
    found: dict[str, Any] = piece.entry.setdefault("params", {}).setdefault(blob.name, {})
    return found


def _start(site: Site, piece: Piece, blob: Blob) -> None:
    if (filler := piece.fillers.get(blob.name)) is None:
        return
    try:
        init = initializer(filler, blob)
        drawn = INITIALIZERS.parse(init)
    except ValueError as error:
        first = error.problems[0] if isinstance(error, InputError) else None
        cause = first.message if first else f"its {filler.type} filler has impossible values"
        site.refuse(cause, filler, "type", first.hint if first else None)
    if drawn != piece.signature.parameters[blob.name].init:
        given = drawn.model_dump(mode="json", exclude_defaults=True)
        _settings(piece, blob)["init"] = {"type": init["type"], **given} if given else init["type"]


def _shared(site: Site, owner: _Owner, blob: Blob, spec: Message) -> dict[str, Any]:
    """Both read the same blob, so ours must be the owner's array, or that with two axes swapped."""
    theirs, share = owner.blob, {"share": f"{owner.piece.node.name}.{owner.blob.name}"}
    if spec.share_mode == "PERMISSIVE" and theirs.shape != blob.shape:
        site.refuse(
            "sharing between blobs of different shapes is not supported", spec, "share_mode"
        )
    if theirs.shape == blob.shape:
        if (theirs.ours, theirs.order, theirs.gates) == (blob.ours, blob.order, blob.gates):
            return share
        swapped = (*theirs.ours[:-2], *theirs.ours[-2:][::-1]) == blob.ours
        ungrouped = all(len(b.split) < 4 or b.split[0] == 1 for b in (theirs, blob))
        if len(blob.shape) == 1 and not (blob.gates or theirs.gates):
            return share
        if swapped and ungrouped and not (blob.gates or theirs.gates):
            return share | {"transpose": True}
    sizes = f"{list(blob.shape)} here and {list(theirs.shape)} in {owner.piece.node.name}"
    site.refuse(
        f'the shared "{spec.name}" must have one shape and meaning; it is {sizes}', spec, "name"
    )
