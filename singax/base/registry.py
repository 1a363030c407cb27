"""Registries, which map the names after ``type:`` in a job file to classes."""

from collections.abc import Callable, Iterator, Mapping
from importlib.metadata import entry_points
from typing import Any, ClassVar, Generic, TypeVar

import pydantic
from pydantic_core import PydanticCustomError, core_schema

from singax.base.errors import InputError, suggest
from singax.base.options import Options
from singax.base.plugins import NEEDS_PLUGIN, mark_as_plugin, plugin_problem


class Component(Options):
    """Base class for the parts that a job file selects with ``{type: name, ...}``.

    A bare name selects a part with all its defaults. Each family (layers, sources, updaters and so
    on) has a base class and a `Registry`. A field that is annotated with the base class accepts any
    registered subclass.
    """

    type_name: ClassVar[str]
    registry: ClassVar["Registry[Any]"]

    @classmethod
    def __get_pydantic_core_schema__(
        cls, source: Any, handler: pydantic.GetCoreSchemaHandler, /
    ) -> core_schema.CoreSchema:
        if "registry" not in vars(cls):
            return handler(source)
        return core_schema.no_info_plain_validator_function(
            cls.registry.parse,
            serialization=core_schema.plain_serializer_function_ser_schema(Component.to_dict),
            metadata={"pydantic_js_functions": [lambda *_: {"x-registry": cls.registry.kind}]},
        )

    def check_registered(self) -> None:
        """Raise an `InputError` unless this very class is registered.

        An unregistered subclass inherits its parent's ``type_name``, and would be saved as the
        parent.
        """
        if "type_name" not in vars(type(self)):
            raise InputError(
                f"{type(self).__name__} is not registered, so a job file cannot name it",
                hint=f'decorate the class with @singax.register_{self.registry.kind}("its_name")',
            )

    def to_dict(self) -> dict[str, Any]:
        """The component as a job file's mapping, with every default filled in."""
        self.check_registered()
        return {"type": self.type_name, **self.model_dump(mode="json")}


C = TypeVar("C", bound=Component)
Member = TypeVar("Member", bound=Component)


class Registry(Mapping[str, type[C]], Generic[C]):
    """Maps type names to the classes of one family of components, such as the layers.

    Installed packages add classes through the entry point group ``singax.<kind>s``. The entry's
    name is the type name, and the entry is loaded only when a job names it.
    """

    families: ClassVar[dict[str, "Registry[Any]"]] = {}

    def __init__(self, kind: str, base: type[C]) -> None:
        self.kind = kind
        self.base = base
        self._members: dict[str, type[C]] = {}
        base.registry = self.families[kind] = self

    def register(self, name: str) -> Callable[[type[Member]], type[Member]]:
        """A class decorator that makes ``type: <name>`` mean that class."""

        def add(member: type[Member]) -> type[Member]:
            checked: Any = member
            if not issubclass(checked, self.base):
                raise TypeError(f"a {self.kind} must be a subclass of {self.base.__name__}")
            old = self._members.get(name, member)
            # The same class may be defined again, as happens when a notebook cell is run twice.
            if (old.__module__, old.__qualname__) != (member.__module__, member.__qualname__):
                raise ValueError(f'the {self.kind} type "{name}" is taken by {old.__qualname__}')
            member.type_name = name
            self._members[name] = checked
            return member

        return add

    def find(self, name: str) -> type[C] | None:
        """The class registered as ``name``, loading a plug-in if necessary; None if there is none."""
        if name not in self._members and name.lower() in self._members:
            name = name.lower()
        if name not in self._members:
            for entry in entry_points(group=f"singax.{self.kind}s", name=name):
                mark_as_plugin(entry.module)
                try:
                    self.register(name)(entry.load())
                except Exception as error:
                    message = f'the plug-in {entry.value} for "{name}" failed to load: {error}'
                    problem = plugin_problem(error)
                    raise InputError(message, problem.position if problem else None) from error
        member = self._members.get(name)
        if member and member.__abstractmethods__:
            lacking = " and ".join(sorted(member.__abstractmethods__))
            raise InputError(f'{member.__name__}, the class for "{name}", must define {lacking}')
        return member

    def parse(self, value: Any) -> C:
        """Build a component from ``{type: name, ...}`` or a bare name, or accept an instance.

        This runs as a pydantic validator, so pydantic adds the key's path to any error.
        """
        if isinstance(value, self.base):
            value.check_registered()
            return value
        options = {"type": value} if isinstance(value, str) else value
        if not isinstance(options, Mapping):
            raise ValueError(f"it should be a {self.kind}, written {{type: ...}}")
        name = options.get("type")
        if not isinstance(name, str):
            raise self._refusal('the key "type" is missing', suggest("", self))
        if (member := self.find(name)) is None:
            raise self._refusal(
                f'unknown {self.kind} type "{name}"', suggest(name, self), NEEDS_PLUGIN
            )
        return member.model_validate({k: v for k, v in options.items() if k != "type"})

    @staticmethod
    def _refusal(message: str, hint: str | None, detail: str | None = None) -> PydanticCustomError:
        return PydanticCustomError(
            "component_type", "{cause}", {"cause": message, "hint": hint, "detail": detail}
        )

    def __getitem__(self, name: str) -> type[C]:
        return self._members[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)
