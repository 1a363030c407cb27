"""The JSON Schema of a job file, for editors, generated from the classes that validate jobs."""

import copy
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from singax.base.registry import Registry
from singax.data import DataSection
from singax.job.sections.cluster import ClusterSection
from singax.job.sections.net import Entry
from singax.job.sections.origin import Origin
from singax.job.sections.params import RuleOptions
from singax.job.sections.predict import PredictSection
from singax.job.sections.pretrained import TYPE, Pretrained
from singax.job.sections.train import TrainSection
from singax.layers import LAYERS

Json = dict[str, Any]

_TEXT = {"type": "string"}
_VARIABLE = r"^\$[\w.]+$|\$\{.*\}"


def json_schema() -> Json:
    """Build the JSON Schema of a job file, covering every type that is registered so far.

    No section is required, since a file that ``extends`` another may give any part of a job.
    """
    definitions: Json = {}
    sections: dict[str, type[BaseModel]] = {
        "data": DataSection,
        "train": TrainSection,
        "cluster": ClusterSection,
        "predict": PredictSection,
        "origin": Origin,
    }
    properties = {name: _model(section, definitions) for name, section in sections.items()}
    for section in properties.values():
        section.pop("required", None)
    properties["params"] = {"type": "array", "items": _model(RuleOptions, definitions)}
    for kind, registry in Registry.families.items():
        shared = _model(Entry, definitions)["properties"] if registry is LAYERS else {}
        members = {TYPE: Pretrained, **registry} if registry is LAYERS else registry
        definitions[kind] = _registry_schema(members, shared, definitions)
    layers = {"type": "array", "items": {"$ref": "#/$defs/layer"}}
    # Inside a block any value may be an $argument, so only the outline is checked.
    inner = {"type": "array", "items": {"type": ["object", "string"]}}
    block = _object({"args": {"type": ["array", "object"]}, "layers": inner})
    for schema in (*properties.values(), *definitions.values()):
        _allow_references(schema)
    definitions["reference"] = _TEXT | {"pattern": _VARIABLE}
    properties |= {
        "vars": {"type": "object", "description": "Values to use as $name or in ${arithmetic}."},
        "$schema": _TEXT,
        "name": _TEXT,
        "extends": _TEXT | {"description": "A job file that this one changes."},
        "blocks": {"type": "object", "additionalProperties": {"anyOf": [block, inner]}},
        "net": layers,
        "updater": {"$ref": "#/$defs/updater"},
    }
    for name in (*sections, "net", "params"):  # a whole section may be a variable too
        section = properties[name]
        properties[name] = section | {"type": [section["type"], "string"], "pattern": _VARIABLE}
    heading = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "singax job"}
    return _linked(heading | _object(properties) | {"$defs": definitions})


def _object(properties: Json) -> Json:
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _model(model: type[BaseModel], definitions: Json) -> Json:
    schema = model.model_json_schema()
    definitions.update(schema.pop("$defs", {}))
    return schema


def _registry_schema(registry: Mapping[str, Any], shared: Json, definitions: Json) -> Json:
    """The schema of one registry's components: a type name, or a mapping with that type's keys.

    Unknown names are allowed, since they may be blocks or plug-ins.
    """
    name = {"anyOf": [{"enum": list(registry)}, _TEXT]}
    cases = []
    for type_name, member in registry.items():
        schema = _model(member, definitions)
        schema["properties"] = {"type": True, **shared, **schema["properties"]}
        matches = {"type": "object", "properties": {"type": {"const": type_name}}}
        cases.append({"if": matches | {"required": ["type"]}, "then": schema})
    mapping = {"type": "object", "properties": {"type": name}, "allOf": cases}
    return {"anyOf": [name, mapping]}


def _allow_references(schema: Any) -> None:
    """Let every key and item within a schema be ``$name`` or ``${...}`` too, in place."""

    def either(inner: Any) -> Any:
        if not isinstance(inner, dict):
            return inner
        _allow_references(inner)
        shown = {key: inner.pop(key) for key in ("title", "description", "default") if key in inner}
        return shown | {"anyOf": [inner, {"$ref": "#/$defs/reference"}]}

    for key, value in schema.items() if isinstance(schema, dict) else ():
        if key == "properties":
            schema[key] = {name: either(copy.deepcopy(inner)) for name, inner in value.items()}
        elif key == "prefixItems":
            schema[key] = list(map(either, value))
        elif key in ("items", "additionalProperties"):
            schema[key] = either(value)
        elif key in ("anyOf", "allOf", "then"):
            for inner in value if isinstance(value, list) else [value]:
                _allow_references(inner)


def _linked(schema: Any) -> Any:
    """Replace each ``x-registry`` marker in a schema with a ``$ref`` to that registry's definition."""
    if isinstance(schema, list):
        return list(map(_linked, schema))
    if not isinstance(schema, dict):
        return schema
    linked = {key: _linked(value) for key, value in schema.items() if key != "x-registry"}
    return linked | ({"$ref": f"#/$defs/{schema['x-registry']}"} if "x-registry" in schema else {})
