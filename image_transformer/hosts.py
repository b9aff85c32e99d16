"""Several processes as one program. Every host runs the same calls in the same order; the first one writes."""

import socket
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from ipaddress import ip_address

import jax
import jax.numpy as jnp
import numpy as np

from image_transformer import devices, messages
from image_transformer.messages import UserError, require


def join_hosts(coordinator: str | None = None, count: int | None = None, index: int | None = None) -> None:
    """Join a multi-host job: call this on every host before using JAX. With no arguments, JAX finds the cluster."""
    devices.use_cores()
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    explicit = (coordinator, count, index) != (None, None, None)
    require(
        not explicit or (coordinator and ":" in coordinator and count and index in range(count)),
        "Give --coordinator HOST:PORT, --hosts N and a --host-index from 0 to N - 1, or else only --cluster.",
    )
    try:
        jax.distributed.initialize(
            coordinator,
            count,
            index,
            cluster_detection_method="deactivate" if explicit else None,
            coordinator_bind_address=listening_address(coordinator) if coordinator and index == 0 else None,
            shutdown_timeout_seconds=30,
        )
    except ValueError as error:
        raise UserError(f"JAX found no cluster: {error} Give --coordinator, --hosts and --host-index.") from error
    messages.muted = not is_first()


def listening_address(coordinator: str) -> str | None:
    """The named interface only, or None for all of them.

    Many systems resolve their own name to loopback, while the other hosts resolve it to the real address.
    """
    host = coordinator.rpartition(":")[0].strip("[]")
    try:
        addresses = {str(found[4][0]) for found in socket.getaddrinfo(host, None)}
    except socket.gaierror as error:
        raise UserError(f"The coordinator's host, {host}, cannot be found: {error.strerror}.") from error
    asked_for = host in addresses or host.lower() == "localhost"
    return coordinator if asked_for or not any(ip_address(address).is_loopback for address in addresses) else None


def is_first() -> bool:
    return jax.process_index() == 0


def largest(values: float | list[bool]) -> np.ndarray | jax.Array:
    """The largest of the hosts' own `values`. This returns at once; reading the result waits for the other hosts."""
    if jax.process_count() == 1:
        return np.asarray(values)
    copies = np.array([values] * jax.local_device_count())
    return jax.jit(jnp.max, static_argnums=1, out_shardings=devices.sharding())(devices.from_hosts(copies), 0)


def from_first(number: int) -> int:
    """The first host's value of a number that is not negative, on every host."""
    return int(largest(int(number) if is_first() else 0))


def require_agreement(text: str, message: str) -> None:
    own = zlib.crc32(text.encode()) >> 1
    require(not largest(own != from_first(own)), message)


@contextmanager
def together() -> Iterator[None]:
    """No host goes on until all have run the block. If it fails on one, it fails on all."""
    try:
        yield
    except Exception:
        bool(largest(True))
        raise
    require(not largest(False), "Another host has stopped. Its output says why.")
