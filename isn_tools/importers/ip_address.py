"""What `ip -j address` prints on a host."""

from typing import Any

from isn_controller.errors import InputError
from isn_tools.importers.facts import Facts, Source, listed, under


def read(source: Source, facts: Facts) -> None:
    entries = {str(e["ifname"]): e for e in map(under, listed(source.json())) if "ifname" in e}
    host = facts.owner(source)
    if not any(name.startswith(("swp", "Ethernet")) for name in entries):
        facts.kinds.setdefault(host, "host")
    # A port's address may be on its VLAN, bond or bridge.
    above = {str(e["link"]): name for name, e in reversed(entries.items()) if e.get("link")}
    above |= {name: str(e["master"]) for name, e in entries.items() if "master" in e}
    for name, entry in entries.items():
        if entry.get("link_type") == "loopback":
            continue
        port = facts.port(host, name)
        flags = listed(entry.get("flags"))
        if "SLAVE" in flags and "master" in entry:
            facts.members[facts.port(host, above[name])].append(port)
        holders = [name, above.get(name, ""), above.get(above.get(name, ""), "")]
        if address := next(filter(None, (_address(entries.get(each)) for each in holders)), ""):
            try:
                facts.set_address(port, address)
            except InputError as error:
                raise source.error(1, f"{name}: {error}") from None
        if entry.get("operstate") in ("DOWN", "LOWERLAYERDOWN"):
            facts.down.add(port)
        for other in listed(entry.get("altnames")):
            facts.aliases[facts.port(host, str(other))] = port
        mac = entry.get("permaddr") or entry.get("address")
        if mac and "MASTER" not in flags and not entry.get("link"):
            facts.macs.setdefault(str(mac).lower(), port)


def _address(entry: Any) -> str:
    for info in map(under, listed(under(entry).get("addr_info"))):
        if info.get("family") == "inet" and info.get("scope", "global") == "global":
            return f"{info.get('local')}/{info.get('prefixlen', 32)}"
    return ""
