"""Restricts a test to loopback connections."""

import ipaddress
import socket
import sys
from contextlib import contextmanager

_LOOPBACK_NAMES = "localhost,127.0.0.1,::1"
_active_logs = []


def _is_local(host):
    if isinstance(host, bytes):
        host = host.decode()
    if host in (None, "", "localhost", socket.gethostname()):
        return True
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return False
    return address.is_loopback or address.is_unspecified


def _check_event(event, arguments):
    if not _active_logs or not event.startswith("socket."):
        return
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if not _is_local(host):
        _active_logs[-1].append(host)
        raise PermissionError(f"A test may connect to loopback addresses only, not to {host!r}.")


sys.addaudithook(_check_event)


@contextmanager
def block_network(monkeypatch):
    """Refuse other hosts, and yield the list of those that this process tried to reach.

    An audit hook does not cover subprocesses, so their proxy is a loopback port that refuses connections.
    """
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        proxy_url = f"http://127.0.0.1:{closed_port.getsockname()[1]}"
        for name, value in {
            "http_proxy": proxy_url,
            "https_proxy": proxy_url,
            "no_proxy": _LOOPBACK_NAMES,
        }.items():
            monkeypatch.setenv(name, value)
            monkeypatch.setenv(name.upper(), value)
        _active_logs.append(refused_hosts := [])
        try:
            yield refused_hosts
        finally:
            _active_logs.pop()
