"""Which proxy the environment names for a server, by the rules that kubectl follows.

Python's own rules differ: they have no address ranges in NO_PROXY, which is how clusters exempt
their API server, and they send loopback through the proxy too.
"""

from collections.abc import Mapping
from ipaddress import ip_address, ip_network
from urllib.parse import urlsplit


def proxy_for(server: str, environment: Mapping[str, str]) -> tuple[str, str]:
    """This returns the proxy's URL, which is empty for none, and the variable that gave it."""

    def lookup(name: str) -> tuple[str, str]:
        name = name if environment.get(name) else name.lower()
        return environment.get(name, ""), name

    url = urlsplit(server)
    host, port = url.hostname or "", url.port or (443 if url.scheme == "https" else 80)
    proxy, variable = lookup(f"{url.scheme.upper()}_PROXY")
    exempt = ["127.0.0.0/8", "::1", *lookup("NO_PROXY")[0].lower().split(",")]
    if not proxy or host == "localhost" or any(_covers(e.strip(), host, port) for e in exempt):
        return "", variable
    return proxy if "://" in proxy else f"http://{proxy}", variable


def _covers(entry: str, host: str, port: int) -> bool:
    """An entry is `*`, an address range, or an address or domain with an optional port."""
    if entry == "*":
        return True
    if entry.count(":") == 1 or "]:" in entry:
        entry, _, only = entry.rpartition(":")
        if only != str(port):
            return False
    try:
        address = ip_address(host)
    except ValueError:
        # With a leading dot, a domain stands for its subdomains alone.
        domain = entry.removeprefix("*")
        return bool(domain) and (host == domain or host.endswith(f".{domain.removeprefix('.')}"))
    try:
        return address in ip_network(entry.strip("[]"), strict=False)
    except ValueError:
        return False
