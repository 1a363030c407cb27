"""The ``cluster`` keys for asynchronous training with parameter servers: Downpour and Hogwild."""

import re
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from singax.base.options import Count, Natural, Options

MAX_GROUPS = 1024
_SYNC_STEPS_PER_SERVER = 10
_TIMEOUT_SECONDS = 120.0


def _address(value: str) -> str:
    match = re.fullmatch(r"(?:(tcp|tls)://)?([\w.-]+|\[[\da-f:]+\]):(\d{1,5})/?", value.lower())
    if not match or not 0 < int(match[3]) < 2**16:
        raise ValueError("it should be an address such as tcp://host:8786 or tls://host:8786")
    return value.lower().removesuffix("/")


class Groups(Options):
    """The worker groups and parameter server groups of asynchronous training, as in SINGA.

    A worker group computes gradients. A server group holds a copy of the model and updates it.
    """

    worker_groups: Annotated[Count, Field(le=MAX_GROUPS)] = 1
    """The number of worker groups. One trains synchronously. Several, each on its own ``mesh``,
    train asynchronously and do not wait for each other.
    """
    server_groups: Annotated[Count, Field(le=MAX_GROUPS)] = 1
    """The number of parameter servers, each with a copy of the model. With several worker groups,
    one server gives Downpour and more give distributed Hogwild.
    """
    sync_every: Count | None = None
    """The steps between averagings of the server groups' models. By default 10 times
    ``server_groups``.
    """
    max_staleness: Natural | None = None
    """The bound on gradient staleness: the most updates that a server may apply while a gradient
    for it is being computed.
    """
    scheduler: Annotated[str, AfterValidator(_address)] | None = None
    """The address of a Dask scheduler to run the groups on. By default they start on this machine,
    on loopback.
    """
    group_timeout: Annotated[float, Field(gt=0, le=1e6)] | None = None
    """The seconds that a group may take to start or to answer before it counts as lost. By default
    120.
    """

    @model_validator(mode="after")
    def _every_key_has_an_effect(self) -> Self:
        if self.server_groups > self.worker_groups:
            raise ValueError(
                f"each of the {self.server_groups} server_groups needs a worker group, "
                f"and worker_groups is {self.worker_groups}"
            )
        if self.sync_every is not None and self.server_groups == 1:
            raise ValueError("sync_every has no effect unless server_groups is 2 or more")
        if self.max_staleness is not None and self.server_groups == self.worker_groups > 1:
            raise ValueError(
                "max_staleness has no effect where each worker group has a server group to itself"
            )
        keys = ("max_staleness", "scheduler", "group_timeout")
        if not self.asynchronous and (idle := [k for k in keys if getattr(self, k) is not None]):
            raise ValueError(
                f"{' and '.join(idle)} can take effect only with 2 or more worker_groups"
            )
        return self

    @property
    def asynchronous(self) -> bool:
        """Whether training is asynchronous, which it is with two or more worker groups."""
        return self.worker_groups > 1

    @property
    def steps_between_syncs(self) -> int:
        """The steps between averagings of the server groups: ``sync_every``, or its default."""
        return self.sync_every or _SYNC_STEPS_PER_SERVER * self.server_groups

    @property
    def group_timeout_seconds(self) -> float:
        """The seconds to wait for a group: ``group_timeout``, or its default."""
        return self.group_timeout or _TIMEOUT_SECONDS

    def server_of(self, worker_group: int) -> int:
        """The index of the server group that a worker group sends its gradients to."""
        return worker_group % self.server_groups
