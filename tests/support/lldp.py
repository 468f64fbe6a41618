"""Other implementations' LLDP frames, written by os-ken's packet library and not by ours."""

from socket import inet_aton

from os_ken.lib.packet import lldp

MAC, NAME, LOCAL = 3, 5, 7
HEADER = bytes.fromhex("0180c200000e" + "020000000009" + "88cc")


def frame(
    name,
    port,
    *,
    subtype=NAME,
    described="",
    address="",
    switch=False,
    ttl=120,
    chassis=9,
    extension=b"",
):
    capable = 0x14 if switch else 0x80
    fields = [
        lldp.ChassisID(subtype=4, chassis_id=bytes([2, 0, 0, 0, 0, chassis])),
        lldp.PortID(subtype=subtype, port_id=port if isinstance(port, bytes) else port.encode()),
        lldp.TTL(ttl=ttl),
        lldp.SystemName(system_name=name.encode()),
        lldp.SystemDescription(system_description=b"Some long-winded operating system " * 6),
        lldp.SystemCapabilities(subtype=4, system_cap=capable, enabled_cap=capable),
        lldp.OrganizationallySpecific(oui=b"\0\x12\x0f", subtype=4, info=b"\x05\xee"),
        lldp.PortDescription(port_description=described.encode()),
    ]
    if address:
        where = {"addr_subtype": 1, "addr": inet_aton(address), "oid": b""}
        fields.append(lldp.ManagementAddress(intf_subtype=2, intf_num=2, **where))
    if extension:
        oui, number, info = extension[:3], extension[3], extension[4:]
        fields.append(lldp.OrganizationallySpecific(oui=oui, subtype=number, info=info))
    return HEADER + bytes(lldp.lldp([*fields, lldp.End()]).serialize(None, None))


def damaged(good, random, count):
    """Yield frames that are cut short, or have bytes changed, behind a good Ethernet header."""
    for _ in range(count):
        data = bytearray(good[: random.choice([len(good), random.randrange(15, len(good))])])
        for _ in range(random.randrange(4)):
            data[random.randrange(14, len(data))] = random.randrange(256)
        yield bytes(data)
