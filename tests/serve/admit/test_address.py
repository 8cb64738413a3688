"""Whose X-Forwarded-For is believed."""

from ipaddress import ip_network

import pytest

from proxy.serve.admit.address import client_address
from tests.support.blocks import ask


@pytest.mark.parametrize(
    ("peer", "lines", "expected"),
    [
        ("10.0.0.1", [], "10.0.0.1"),
        ("192.0.2.1", ["203.0.113.7"], "192.0.2.1"),
        ("10.0.0.1", ["198.51.100.1, 203.0.113.7, 10.1.2.3"], "203.0.113.7"),
        ("10.0.0.1", ["203.0.113.7", "10.1.2.3"], "203.0.113.7"),
        ("10.0.0.1", ["203.0.113.7, unknown, 10.1.2.3"], "10.1.2.3"),
        ("10.0.0.1", ["10.1.2.3"], "10.1.2.3"),
        ("::ffff:10.0.0.1", ["2001:DB8::1%any text"], "2001:db8::1"),
    ],
)
def test_each_trusted_hop_names_the_one_before(peer, lines, expected):
    headers = [(b"X-Forwarded-For", line.encode()) for line in lines]
    assert client_address(peer, headers, [ip_network("10.0.0.0/8")]) == expected


async def test_each_request_on_a_proxys_connection_has_its_own_address(serve, upstream):
    proxy = await serve(upstream, environ={"SEAMLINE_TRUSTED_PROXIES": "10.0.0.0/8, 127.0.0.1"})
    for address in "203.0.113.7", "203.0.113.8":
        await proxy.post(ask(), x_forwarded_for=address)
        assert (await proxy.logged())[0]["clientAddress"] == address
