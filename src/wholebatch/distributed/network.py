"""Giving gloo an address that other machines can reach.

Gloo listens where this host's name resolves to. Debian resolves it to 127.0.1.1, and some containers to nothing.
"""

import os
import socket
import struct
import sys
from collections.abc import Sequence
from contextlib import suppress
from ipaddress import ip_address

VARIABLE = "GLOO_SOCKET_IFNAME"
FIX = f"On each machine, set {VARIABLE} to the network interface that reaches the others, such as eth0."

_SIOCGIFADDR = 0x8915


def is_loopback(address: str) -> bool:
    return ip_address(address).is_loopback


def source_address(host: str) -> str:
    """This machine's address on its route to `host`. Nothing is sent."""
    with suppress(OSError):
        found = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)
        for family, kind, _, _, target in sorted(found, key=lambda item: item[0] != socket.AF_INET):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(target)
                return probe.getsockname()[0]
    return "127.0.0.1"


def choose_interface(addresses: Sequence[str], rank: int) -> str | None:
    """Set the variable if gloo needs it, given the address of each rank's machine. Or say what is wrong."""
    several, host = not all(map(is_loopback, addresses)) and len(set(addresses)) > 1, socket.gethostname()
    if chosen := os.environ.get(VARIABLE):
        names = [name for _, name in socket.if_nameindex()] if sys.platform == "linux" else chosen.split(",")
        if unknown := [name for name in chosen.split(",") if name.partition(":")[0] not in names]:
            return f"{VARIABLE} names {unknown[0]}, but {host} has only {', '.join(names)}. {FIX}"
        if several and chosen in ("lo", "lo0"):
            return f"{VARIABLE} is {chosen} on {host}, which other machines cannot reach. {FIX}"
    elif several and is_loopback(_listening_address(host)):
        if (interface := _interface_with(addresses[rank])) is None:
            return f"The name {host} resolves to no address that other machines can reach. {FIX}"
        os.environ[VARIABLE] = interface
    return None


def _listening_address(host: str) -> str:
    """As gloo chooses: the first of the name's addresses that is this machine's."""
    with suppress(OSError, UnicodeError):
        for family, kind, _, _, address in socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.bind(address)
                return str(address[0])
    return "127.0.0.1"


def _interface_with(address: str) -> str | None:
    """Gloo takes an interface's first IPv4 address, so no other counts."""
    if sys.platform != "linux":
        return None
    import fcntl

    for _, name in socket.if_nameindex():
        with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            request = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("40s", name.encode()))
            if socket.inet_ntoa(request[20:24]) == address:
                return name
    return None
