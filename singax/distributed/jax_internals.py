"""The private JAX interfaces that multi-process training needs.

JAX has no public way to reach the coordinator's key-value store, to choose the address that Gloo
listens on, or to ask whether its backends have started. Check this file when upgrading JAX.
"""

from collections.abc import Callable
from typing import Any

from jax._src import distributed, xla_bridge
from jaxlib import _jax


def backends_are_initialized() -> bool:
    """Whether JAX has started its backends, after which this process can no longer join others."""
    return xla_bridge.backends_are_initialized()


def key_value_store() -> Any:
    """The client of the ``jax.distributed`` coordinator, with its key-value store and barriers."""
    return distributed.global_state.client


def rank_and_size() -> tuple[int, int]:
    """This process's rank and the number of processes, as ``jax.distributed`` was told them.

    Unlike ``jax.process_index``, this does not start the backends.
    """
    return distributed.global_state.process_id, distributed.global_state.num_processes


def set_gloo_address(choose: Callable[[str | None], str | None]) -> None:
    """Make Gloo, which runs the CPU collectives, listen on ``choose(coordinator_address)``.

    ``choose`` is called when the CPU backend starts. If it returns None, Gloo chooses.
    """

    def cpu_client() -> Any:
        address = choose(distributed.global_state.coordinator_address)
        collectives = _jax.make_gloo_tcp_collectives(key_value_store(), hostname=address)
        return xla_bridge.make_cpu_client(collectives)

    xla_bridge.register_backend_factory("cpu", cpu_client, priority=0, fail_quietly=False)
