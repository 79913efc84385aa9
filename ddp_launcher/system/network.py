"""Addresses and listening sockets."""

import contextlib
import ipaddress
import socket
import sys

LOOPBACK = "127.0.0.1"
LOOPBACK_INTERFACE = "lo" if sys.platform == "linux" else "lo0"


def is_loopback(host: str) -> bool:
    """Looks up no name: a machine's name may resolve to loopback on that machine, and still be reached by others."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def bind(port: int, *, loopback: bool) -> socket.socket:
    """A TCP socket that is bound but does not listen yet, so that a server can still take its port."""
    dual = not loopback and socket.has_dualstack_ipv6()
    bound = socket.socket(socket.AF_INET6 if dual else socket.AF_INET)
    try:
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if dual:
            bound.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        bound.bind((LOOPBACK if loopback else "", port))
    except OSError:
        bound.close()
        raise
    return bound


def own_address_towards(host: str, port: int, timeout_s: float = 2) -> str | None:
    """The address from which we reach a server, or None if it does not answer."""
    with contextlib.suppress(OSError), socket.create_connection((host, port), timeout_s) as probe:
        return str(probe.getsockname()[0])
    return None


def resolve(host: str) -> list[str]:
    try:
        return [str(entry[4][0]) for entry in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]
    except OSError:
        return []


def _interfaces() -> dict[str, str]:
    import psutil  # slow to import, and ranks need this module but not this function

    up = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    return {
        entry.address: name
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if name in up and entry.family in (socket.AF_INET, socket.AF_INET6) and "%" not in entry.address
    }


def is_this_machine(host: str) -> bool:
    own = _interfaces()
    return host == socket.gethostname() or any(is_loopback(ip) or ip in own for ip in resolve(host))


def public_addresses() -> list[str]:
    """Addresses at which other machines may reach this one, the likeliest first."""
    own = _interfaces()
    named = [address for address in resolve(socket.gethostname()) if address in own]
    ordered = dict.fromkeys([*named, *sorted(own, key=lambda address: ":" in address)])
    return [address for address in ordered if not is_loopback(address)] or [LOOPBACK]


def gloo_interface(address: str) -> str | None:
    """The interface to name in GLOO_SOCKET_IFNAME, since gloo itself goes by the host name's address."""
    if is_loopback(address):
        return LOOPBACK_INTERFACE
    own = _interfaces()
    # `address` may resolve to 127.0.1.1 here, or belong to a proxy in front of this machine.
    addresses = [*resolve(address), *public_addresses()]
    return next((own[ip] for ip in addresses if ip in own and not is_loopback(ip)), None)
