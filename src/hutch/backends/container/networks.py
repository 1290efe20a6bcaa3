"""The networks between a project's sandboxes. The kernel carries their traffic, so they need no host and no helper.

For each of its networks a sandbox has a bridge, `eth0` and so on, which holds its address. A veth pair joins that to
the bridge of each other sandbox on the network. Every port is isolated, so a bridge passes nothing on from one to
another, and the mesh has no loop. A pair ends with either of its sandboxes.

Making a pair takes CAP_NET_ADMIN in two user namespaces at once. No process inside either has that, but the host does,
even an unprivileged one: a namespace's owner has every capability in it, from outside. So the set-up stage only opens
a netlink socket in each sandbox's network, and the host sends the requests.
"""

import contextlib
import errno
import ipaddress
import os
import socket
import struct
from collections.abc import Iterator, Sequence

from hutch.backends import netlink, processes
from hutch.backends.isolation import stage
from hutch.backends.netlink import NESTED, attributes
from hutch.backends.store import Store
from hutch.contract.errors import BackendUnavailableError
from hutch.contract.services import Service, ServiceNetwork

_NEW_LINK, _DELETE_LINK, _GET_LINK, _SET_LINK, _NEW_ADDRESS, _NEW_ROUTE = 16, 17, 18, 19, 20, 24
_ACKNOWLEDGE, _ERROR = 0x4, 2
_MAC, _NAME, _MASTER, _LINK_INFO, _BY_FAMILY, _NAMESPACE = 1, 3, 10, 18, 26, 28
_KIND, _KIND_DATA, _PORT_DATA = 1, 2, 5
_VETH_PEER, _ISOLATED, _SNOOPING = 1, 33, 23
_FORWARDING, _ARP_IGNORE = 1, 19
_ADDRESS_MODE, _NO_ADDRESS = 8, b"\1"
_LOCAL, _BROADCAST = 2, 4
_DESTINATION, _MAIN_TABLE, _STATIC, _UNREACHABLE = 1, 254, 4, 7
_UP = 1
_FIRST_INDEX = 1 << 20
"""Of the bridges. The kernel numbers other devices from 1."""

Sockets = dict[processes.ProcessName, socket.socket]
"""Each sandbox's, kept because every peer's wake needs it. It holds the sandbox's network, so close it at its end."""


def _number(value: int) -> bytes:
    return struct.pack("I", value)


def _link(name: str, values: dict[int, bytes] | None = None, *, index: int = 0, flags: int = 0) -> bytes:
    return struct.pack("BxHiII", 0, 0, index, flags, flags) + attributes(
        {_NAME: name.encode() + b"\0", **(values or {})}
    )


class _Sandbox:
    def __init__(self, service: Service, kernel: socket.socket, namespace: int) -> None:
        self._kernel, self.namespace = kernel, namespace
        self.networks = {network.name: network for network in service.networks}
        self._numbers = {name: number for number, name in enumerate(self.networks)}

    def _ask(self, kind: int, body: bytes, flags: int = netlink.REQUEST, harmless: int = 0) -> bool:
        """False if it fails with the `harmless` error."""
        # With an address, the kernel asks only for the sender's capabilities, and not those of the socket's opener.
        self._kernel.sendto(netlink.message(kind, body, flags | _ACKNOWLEDGE * (kind != _GET_LINK)), (0, 0))
        answer_kind, code = struct.unpack_from("4xH10xi", self._kernel.recv(1 << 16))
        if answer_kind == _ERROR and code and -code != harmless:
            raise OSError(-code, os.strerror(-code))
        return answer_kind != _ERROR or not code

    def _bring_up(self, name: str) -> None:
        no_ipv6 = attributes({NESTED | socket.AF_INET6: attributes({_ADDRESS_MODE: _NO_ADDRESS})})
        self._ask(_SET_LINK, _link(name, {NESTED | _BY_FAMILY: no_ipv6}), harmless=errno.EAFNOSUPPORT)
        self._ask(_SET_LINK, _link(name, flags=_UP))

    def make_bridges(self) -> None:
        for network_name, number in self._numbers.items():
            own = ipaddress.IPv4Interface(self.networks[network_name].address)
            name, index = f"eth{number}", _FIRST_INDEX + number
            kind = attributes({_KIND: b"bridge", NESTED | _KIND_DATA: attributes({_SNOOPING: b"\0"})})
            # The same hardware address in every boot, so that what its peers remember stays true.
            bridge = _link(name, {_MAC: b"\x02\x42" + own.packed, NESTED | _LINK_INFO: kind}, index=index)
            self._ask(_NEW_LINK, bridge, netlink.CREATE, errno.EEXIST)
            # A new namespace copies the machine's settings, under which it might route from one network to the next,
            # or answer on one for its address on another.
            settings = attributes({NESTED | 1: attributes({_FORWARDING: _number(0), _ARP_IGNORE: _number(1)})})
            self._ask(_SET_LINK, _link(name, {NESTED | _BY_FAMILY: attributes({NESTED | socket.AF_INET: settings})}))
            address = struct.pack("4BI", socket.AF_INET, own.network.prefixlen, 0, 0, index)
            address += attributes({_LOCAL: own.packed, _BROADCAST: own.network.broadcast_address.packed})
            self._ask(_NEW_ADDRESS, address, netlink.CREATE, errno.EEXIST)
            self._bring_up(name)

    def shut_out(self, network: ServiceNetwork) -> None:
        """Its way out would accept a connection to that network before the host refused it, and so a port look open."""
        subnet = ipaddress.IPv4Interface(network.address).network
        route = struct.pack("8BI", socket.AF_INET, subnet.prefixlen, 0, 0, _MAIN_TABLE, _STATIC, 0, _UNREACHABLE, 0)
        route += attributes({_DESTINATION: subnet.network_address.packed})
        self._ask(_NEW_ROUTE, route, netlink.CREATE, errno.EEXIST)

    def _port_to(self, peer: ServiceNetwork) -> str:
        return f"to{self._numbers[peer.name]}-{ipaddress.IPv4Interface(peer.address).packed.hex()}"

    def connect(self, other: "_Sandbox", network: str) -> None:
        ends = (self, self._port_to(other.networks[network])), (other, other._port_to(self.networks[network]))
        if not all(side._ask(_GET_LINK, _link(port), harmless=errno.ENODEV) for side, port in ends):
            for side, port in ends:  # A lone end leads to an earlier boot, which the kernel has yet to clear away.
                side._ask(_DELETE_LINK, _link(port), harmless=errno.ENODEV)
            far_end = attributes({_VETH_PEER: _link(ends[1][1], {_NAMESPACE: _number(other.namespace)})})
            kind = attributes({_KIND: b"veth", NESTED | _KIND_DATA: far_end})
            self._ask(_NEW_LINK, _link(ends[0][1], {NESTED | _LINK_INFO: kind}), netlink.CREATE)
        for side, port in ends:
            side._ask(_SET_LINK, _link(port, {_MASTER: _number(_FIRST_INDEX + side._numbers[network])}))
            isolated = attributes({NESTED | _PORT_DATA: attributes({_ISOLATED: b"\1"})})
            side._ask(_NEW_LINK, _link(port, {NESTED | _LINK_INFO: isolated}))
            side._bring_up(port)


@contextlib.contextmanager
def _opened(store: Store, kept: Sockets, service: Service, process: processes.ProcessName) -> Iterator[_Sandbox]:
    with open(f"/proc/{processes.pid_of(process)}/ns/net", "rb", buffering=0) as namespace:
        # It is taken out while in use, so that no other thread reads its answers.
        kernel = kept.pop(process, None) or stage.of(store).open_network(process, service.hostname)
        try:
            if not processes.is_alive(process):  # Then the namespace may be another's.
                raise ProcessLookupError(errno.ESRCH, os.strerror(errno.ESRCH))
            yield _Sandbox(service, kernel, namespace.fileno())
        finally:
            if kept.setdefault(process, kernel) is not kernel:
                kernel.close()
            if not processes.is_alive(process) and (ended := kept.pop(process, None)):
                ended.close()


def join(
    store: Store,
    kept: Sockets,
    service: Service,
    process: processes.ProcessName,
    peers: Sequence[tuple[Service, processes.ProcessName | None]],
) -> None:
    """Give a sandbox its host name and its networks, and connect it to those `peers` that are on them.

    Doing it again changes nothing. Those peers that have a process have been through this themselves.
    """
    try:
        with _opened(store, kept, service, process) as own:
            own.make_bridges()
            for peer, peer_process in peers:
                for network in peer.networks:
                    if network.name not in own.networks:
                        own.shut_out(network)
                shared = [network.name for network in peer.networks if network.name in own.networks]
                if shared and peer_process:
                    with _unless_ended(peer_process), _opened(store, kept, peer, peer_process) as other:
                        for name in shared:
                            own.connect(other, name)
    except (OSError, BackendUnavailableError) as error:
        raise BackendUnavailableError(
            f"The service {service.name} was not woken, since its networks cannot be made: {error}. They take the "
            "set-up stage, which `hutch doctor` tries, and a kernel with the modules bridge and veth."
        ) from None


@contextlib.contextmanager
def _unless_ended(process: processes.ProcessName) -> Iterator[None]:
    try:
        yield
    except (OSError, BackendUnavailableError):
        if os.path.exists(f"/proc/{processes.pid_of(process)}/ns/net") and processes.is_alive(process):
            raise
