"""The guard that keeps tests on loopback. These tests raise audit events, and open no connection."""

import subprocess
import sys

import pytest

from tests.support.network import block_network


@pytest.mark.parametrize(
    ("event", "arguments", "host"),
    [
        ("socket.connect", (None, ("192.0.2.1", 443)), "192.0.2.1"),
        ("socket.getaddrinfo", ("service.invalid", 443, 0, 0, 0), "service.invalid"),
    ],
)
def test_another_host_is_refused_and_recorded(monkeypatch, event, arguments, host):
    with block_network(monkeypatch) as refused_hosts, pytest.raises(PermissionError):
        sys.audit(event, *arguments)
    assert refused_hosts == [host]


def test_a_subprocess_has_a_loopback_proxy():
    code = "import urllib.request; print(urllib.request.getproxies()['https'])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).startswith("http://127.0.0.1:")
