"""Methods that do not keep their object alive."""

import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any, TypeVar, cast

Method = TypeVar("Method", bound=Callable[..., Any])


def weak(method: Method) -> Method:
    """The method bound to a weak proxy of its object, for that object to ``jax.jit`` and store.

    With the plain method the two form a cycle. Python's collector counts objects and not bytes, so
    the object's data and weights could then outlive it by many runs.
    """
    bound = cast(MethodType, method)
    return cast(Method, MethodType(bound.__func__, weakref.proxy(bound.__self__)))
