"""A client's address, where trusted proxies stand between it and Seamline."""

from collections.abc import Iterable, Sequence
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address


def client_address(
    peer: str, headers: Iterable[tuple[bytes, bytes]], trusted: Sequence[IPv4Network | IPv6Network]
) -> str:
    """Each trusted hop names the one before it, at the right of X-Forwarded-For. Anyone can write the rest."""
    entries = b",".join(value for name, value in headers if name.lower() == b"x-forwarded-for").split(b",")
    shown, address = peer, _address(peer)
    while entries and address is not None and any(address in network for network in trusted):
        if (address := _address(entries.pop().strip().decode("latin-1"))) is not None:
            shown = str(address)
    return shown


def _address(text: str) -> IPv4Address | IPv6Address | None:
    try:
        address = ip_address(text)
    except ValueError:
        return None
    if isinstance(address, IPv6Address):
        return address.ipv4_mapped or IPv6Address(address.packed)  # a zone, which may be any text, is left out
    return address
