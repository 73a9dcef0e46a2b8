"""Parses /etc/resolv.conf and /etc/hosts. This module is sent to containers as source."""

from __future__ import annotations


def read_nameservers() -> list[str]:
    """Return the configured nameservers, or loopback (the resolvers' default) if none."""
    return [address.partition("%")[0] for address in _read_setting("nameserver")] or ["127.0.0.1"]


def read_search_domains() -> list[str]:
    return [domain.strip(".") for domain in (*_read_setting("search"), *_read_setting("domain"))]


def read_host_entries() -> list[list[str]]:
    """Return each line of /etc/hosts as [address, *names]."""
    return [words for words in _read_fields("/etc/hosts") if len(words) > 1]


def _read_setting(key: str) -> list[str]:
    return [
        value
        for words in _read_fields("/etc/resolv.conf")
        if words[:1] == [key]
        for value in words[1:]
    ]


def _read_fields(path: str) -> list[list[str]]:
    try:
        with open(path, errors="replace") as file:
            return [line.partition("#")[0].lower().split() for line in file]
    except OSError:
        return []
