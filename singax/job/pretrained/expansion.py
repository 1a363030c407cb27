"""Rewriting a job with ``pretrained`` entries to one with blocks of ordinary layers."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from typing import Any

from singax.base.errors import InputError, Problems
from singax.base.position import Position
from singax.job.document import Table, from_python
from singax.job.overlay import with_override
from singax.job.pretrained.data import ModelData, editable
from singax.job.pretrained.output import measures, readers, untrained_layers, with_output
from singax.job.pretrained.use import Use, look_up
from singax.job.sections.net import ENTRY_KEYS, as_table, entry_names
from singax.job.sections.pretrained import TYPE, Pretrained, block_entries, entry_type
from singax.job.validation import validate
from singax.pretrained.model import with_inputs


def expand_pretrained(document: Table, problems: Problems) -> Table:
    """A copy of a job's document with blocks in place of its ``pretrained`` entries.

    Raises:
        InputError: An entry has a mistake. The rest of the job depends on it, and is not checked.
    """
    document, before = document.pick(document), len(problems.found)
    entries = [as_table(entry, document.at("net")) for entry in document["net"]]
    blocks = document["blocks"] = (given := document.get("blocks") or Table()).pick(given)
    _refuse_in_blocks(blocks, problems)
    if "train" in document:
        document["train"] = train = editable(document["train"])
        if isinstance(train, Table) and "init_from" in train:
            train["init_from"] = editable(train["init_from"])
    data, uses = ModelData(document.get("data")), dict[int, Use]()
    for index, (name, entry) in enumerate(zip(entry_names(entries), entries, strict=True)):
        if entry_type(entry) == TYPE and (keys := _own_keys(name, entry, problems)):
            with problems.gather(entry.position, _subject(name)):
                use = look_up(name, entry, keys)
                data.check_kind(use)
                read_by = [entries[at] for at in readers(entries, index)]
                uses[index] = use = replace(use, model=with_output(use, data.target, read_by))
                _check_keys(use, list(uses.values()))
                data.fill_in(use, new_tokens=_is_fresh(document, f"{name}/tokens"))
    if len(problems.found) > before:
        problems.check()
    for index, use in uses.items():
        _match_classifier(entries, index, use)
        document = _with_records(document, use, problems)
    expanded = {index: _block_uses(use, blocks, data.pairs) for index, use in uses.items()}
    document["net"] = [new for at, old in enumerate(entries) for new in expanded.get(at, [old])]
    if "data" in document:
        document["data"] = data.section
    return document


def _subject(name: str) -> str:
    return f'layer "{name}" ({TYPE})'


def _refuse_in_blocks(blocks: Table, problems: Problems) -> None:
    for name, block in blocks.items():
        for entry in block_entries(block):
            if entry_type(entry) == TYPE:
                problems.add(
                    f'block "{name}": a pretrained model cannot be inside a block',
                    as_table(entry, blocks.at(name)).position,
                    hint="list it in net; to use it twice, list it again with share",
                )


def _own_keys(name: str, entry: Table, problems: Problems) -> Pretrained | None:
    own = entry.pick(key for key in entry if key != "type" and key not in ENTRY_KEYS)
    parse, at = Pretrained.model_validate, entry.position
    return validate(parse, own, _subject(name), at, problems, other_keys=ENTRY_KEYS)


def _check_keys(use: Use, uses: Sequence[Use]) -> None:
    """Refuse the keys that would leave the model's weights unloaded, or that have no effect."""
    entry = use.entry
    if entry.get("repeat") is not None:
        raise InputError("a pretrained model cannot have repeat", hint="list it again instead")
    if entry.get("params"):
        hint = f'give rules in the job\'s own params section, as in {{match: "{use.name}/*", ...}}'
        raise InputError("a pretrained model has no params of its own", hint=hint)
    frozen = str(entry.get("frozen")).lower() == "true" and not entry.get("lora")
    if frozen and use.keys.lr_mult is not None:
        raise InputError("lr_mult has no effect on a frozen model", hint="remove one of the two")
    for other in uses:
        shares = (
            other.name in (use.name, entry.get("share")) or other.entry.get("share") == use.name
        )
        if shares and other.location != use.location:
            raise InputError(f'it shares its parameters with "{other.name}", another model')


def _is_fresh(document: Table, layer: str) -> bool:
    value: Any = document
    for key in ("train", "init_from", "fresh"):
        value = value.get(key) if isinstance(value, dict) else None
    return isinstance(value, list) and any(str(name).startswith(layer) for name in value)


def _match_classifier(entries: list[Table], index: int, use: Use) -> None:
    """Leave out the bias of a last dense layer where Transformers' classifier could not hold it."""
    if use.model.head != "pooled":
        return
    if use.model.with_head("classification").entries()[-1].get("bias", True):
        return
    for at in readers(entries, index):
        last = all(measures(entries[reader]) for reader in readers(entries, at))
        if last and entry_type(entries[at]) == "dense" and "bias" not in entries[at]:
            entries[at] = entries[at].pick(entries[at])
            entries[at]["bias"] = False


def _block_uses(use: Use, blocks: Table, pairs: bool) -> list[Table]:
    """Add the model's blocks to ``blocks``, and return the entries that stand for it in the net."""
    entry, at = use.entry, use.entry.position
    inputs = {"input_ids": "input", "pixel_values": "input"}
    if isinstance(entry.get("from"), list) and len(entry["from"]) > 1:
        inputs["token_type_ids"] = "input:1"
    elif pairs:
        inputs["token_type_ids"] = "token_type_ids"
    types = {kind: _free_name(kind, blocks) for kind in use.model.blocks()}
    for kind, layers in use.model.blocks().items():
        blocks.put(types[kind], _at(_named(layers, types), at), at)
    layers = _named(use.model.entries(), types)
    # Layers that start untrained have to train, so they go beside the block that is frozen.
    body = len(use.model.with_head("hidden").entries()) if untrained_layers(use.model) else None
    parts = [(layers[:body], ()), *([(layers[body:], ("from", "frozen", "lora"))] if body else [])]
    result = []
    for part, left_out in parts:
        new = entry.pick(key for key in entry if key in ENTRY_KEYS and key not in left_out)
        new.update(name=use.name, type=_free_name(TYPE, blocks))
        blocks.put(new["type"], _at(with_inputs(part, inputs), at), at)
        result.append(new)
    return result


def _named(layers: list[Any], types: dict[str, str]) -> list[Any]:
    """Layers with their default names spelled out, and with the new names of their blocks."""
    pairs = zip(entry_names(from_python(layers)), layers, strict=True)
    return [
        {**layer, "name": name, "type": types.get(layer["type"], layer["type"])}
        for name, layer in pairs
    ]


def _free_name(name: str, blocks: Table) -> str:
    numbered = (name if number == 1 else f"{name}_{number}" for number in count(1))
    return next(each for each in numbered if each not in blocks)


def _at(value: Any, position: Position | None) -> Any:
    """Plain data as a part of a document, all of it on one line."""
    if isinstance(value, list | tuple):
        return [_at(item, position) for item in value]
    if not isinstance(value, dict):
        return value
    table = Table(position)
    table.update((key, _at(item, position)) for key, item in value.items())
    return table


def _with_records(document: Table, use: Use, problems: Problems) -> Table:
    """A document that says where the model's weights are, how they are named and how they train."""
    model, at = use.model, use.entry.position
    if use.keys.lr_mult is not None and isinstance(rules := document.get("params") or [], list):
        own = [{"match": use.name, "lr_mult": use.keys.lr_mult}]
        own += [{"match": f"{use.name}/{name}", "lr_mult": 1} for name in untrained_layers(model)]
        document.put("params", [*_at(own, at), *rules], document.at("params"))
    if use.entry.get("share"):
        return document
    if document.get("origin") is None:
        document.put("origin", _at({"format": "transformers"}, at), at)
    origin = {**dict(use.origin), "head": model.head}
    for path, value in (("origin", origin), ("train.init_from", use.location)):
        if isinstance(document.get(path.partition(".")[0]), Table):
            document = _with_model(document, path, use.name, _at(value, at), problems)
    return document


def _with_model(document: Table, path: str, name: str, value: Any, problems: Problems) -> Table:
    """A document with one more item under ``path.models``. A name may hold dots."""
    section: Any = document
    for key in (*path.split("."), "models"):
        section = section.get(key) if isinstance(section, dict) else None
    models = {name: value, **(section if isinstance(section, dict) else {})}
    return with_override(document, (f"{path}.models", models), problems, "pretrained")
