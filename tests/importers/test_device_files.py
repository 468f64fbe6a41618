"""Files that switches, hosts and Slurm give, alone and together."""

import json

import pytest

from isn_controller.errors import InputError

MAC = "02:00:00:00:00:07"


def lldp_table(*rows, prompt=""):
    header = ("LocalPort", "RemoteDevice", "RemotePortID", "Capability", "RemotePortDescr")
    lines = ["".join(cell.ljust(20) for cell in row) for row in (header, ["-" * 18] * 5, *rows)]
    return "\n".join([prompt, *lines, "-" * 50, f"Total entries displayed:  {len(rows)}\n"])


def interface(name, ip=None, **more):
    info = [{"family": "inet6", "local": "fe80::1", "prefixlen": 64, "scope": "link"}]
    if ip:
        local, bits = ip.split("/")
        info.append({"family": "inet", "local": local, "prefixlen": int(bits), "scope": "global"})
    return {"ifindex": 2, "ifname": name, "link_type": "ether", "addr_info": info, **more}


def config_db(name, **tables):
    ports = {f"Ethernet{8 * i}": {"alias": f"etp{i + 1}", "speed": "400000"} for i in range(4)}
    return {"DEVICE_METADATA": {"localhost": {"hostname": name}}, "PORT": ports, **tables}


PORT = {"id": {"type": "ifname", "value": "swp3"}}
CHASSIS = {"id": {"type": "mac", "value": MAC}, "capability": {"type": "Station", "enabled": True}}
JSON0 = {
    "name": "ens1",
    "chassis": [{"id": [CHASSIS["id"]], "name": [{"value": "l1"}]}],
    "port": [{"id": [PORT["id"]]}],
}


@pytest.mark.parametrize(
    "content",
    [
        {"lldp": {"interface": {"ens1": {"chassis": {"l1": CHASSIS}, "port": PORT}}}},
        {"lldp": {"interface": [{"ens1": {"chassis": {"l1": CHASSIS}, "port": PORT}}]}},
        {"lldp": [{"interface": [JSON0]}]},
    ],
)
@pytest.mark.parametrize("name", ["n1.json", "lldp_n1.json", "n1.lldp.json", "n1/lldpctl.json"])
def test_lldpctl(imported, content, name):
    found = imported({name: content})
    assert (found.cables, found.hosts) == ({"l1:swp3 n1:ens1"}, ["n1"])


def test_sonic_configurations_keep_their_addresses(imported):
    leaf = config_db(
        "l1",
        INTERFACE={"Ethernet0|10.1.0.0/31": {}, "Ethernet8|10.2.0.1/30": {}, "Ethernet8": {}},
        LOOPBACK_INTERFACE={"Loopback0|fc00::1/128": {}, "Loopback0|10.3.0.1/32": {}},
        MGMT_INTERFACE={"eth0|192.0.2.9/24": {}},
        DEVICE_NEIGHBOR={
            "Ethernet0": {"name": "n1", "port": "eth0"},
            "Ethernet16": {"name": "s1", "port": "etp3"},
        },
    )
    spine = config_db("s1", INTERFACE={"Ethernet0|10.2.0.2/30": {}})
    spine["PORT"]["Ethernet16"] |= {"admin_status": "down", "speed": "200000"}
    found = imported({"a.json": leaf, "b.json": spine})
    assert {name: link[2:] for name, link in found.links.items()} == {
        "l1:Ethernet0 n1:eth0": (400e9, False, None),
        "l1:Ethernet16 s1:Ethernet16": (200e9, True, None),
        "l1:Ethernet8 s1:Ethernet0": (400e9, False, ("10.2.0.1", "10.2.0.2")),
    }
    assert found.ips == {"n1:eth0": "10.1.0.1"}
    switch = found.topology.switches[0]
    assert (switch.dpid, switch.ip, switch.management) == (None, "10.3.0.1", "192.0.2.9")


@pytest.mark.parametrize("leaf_description", ["", "Ethernet0"])
def test_a_cable_that_both_ends_know_by_aliases_is_one(imported, leaf_description):
    leaf = lldp_table(
        ("Ethernet8", "s1", "etp1", "BR", leaf_description), prompt="a@l1:~$ lldpshow"
    )
    spine = lldp_table(("Ethernet0", "l1", "etp2", "BR", "to l1"), prompt="a@s1:~$ show lldp table")
    assert imported(leaf + spine).cables == {"l1:Ethernet8 s1:Ethernet0"}


def test_a_table_copied_from_a_terminal(imported):
    text = lldp_table(("Ethernet0", "n1", "ens1", "", ""), prompt="\x1b[32ma@l1\x1b[0m:~$ lldpshow")
    assert imported(text.replace(" ", "\xa0").replace("\n", "\r")).cables == {
        "l1:Ethernet0 n1:ens1"
    }


def test_a_table_lldp_and_addresses_make_one_topology(imported):
    found = imported(
        {
            "l1=x.txt": lldp_table(
                ("Ethernet0", "localhost", MAC, "", ""),
                ("Ethernet8", "N2.example.net", "02:00:00:00:00:08", "BR", "ens1"),
                ("eth0", "m1", "swp1", "BR", ""),
            ),
            "n1.ip.json": [interface("ens1", "172.16.0.1/24", address=MAC)],
            "n2.ip.json": [interface("ens1"), interface("ens1.7", "172.16.0.2/24", link="ens1")],
            "plan.csv": "from,to,rate\nn1:ens1,l1:Ethernet0,200G\nn2:ens1,l1:Ethernet16,200G\n",
        }
    )
    assert found.cables == {"l1:Ethernet0 n1:ens1", "l1:Ethernet8 n2:ens1"}
    assert found.ips == {"n1:ens1": "172.16.0.1", "n2:ens1": "172.16.0.2"}
    assert [link.rate_bps for link in found.topology.links] == [200e9, 200e9]
    assert "another cable is on their ports: n2:ens1–l1:Ethernet16" in found.notes


def test_the_ports_of_a_bond_are_one_gpus(imported):
    ports = [interface(f"eth{i}", master=f"bond{i % 2}", flags=["SLAVE"]) for i in range(4)]
    bonds = [interface(f"bond{i}", f"172.16.{i}.1/24", flags=["MASTER"]) for i in range(2)]
    cables = "".join(f"n1:eth{i},l{i // 2}:swp{i}\n" for i in range(4))
    found = imported({"c.csv": f"from,to\n{cables}", "all": f"n1: {json.dumps(ports + bonds)}\n"})
    names = [[found.fabric.nics[n].name for n in nics] for nics in found.fabric.gpu_nics("n1")]
    assert names == [["eth0", "eth2"], ["eth1", "eth3"]]
    assert (found.ips["n1:eth0"], found.ips["n1:eth1"]) == ("172.16.0.1", "172.16.1.1")


@pytest.mark.parametrize(
    ("text", "tiers"),
    [
        (
            "SwitchName=t Switches=a[1-2]\nswitchname=a1 nodes=n[08-09] # x\n"
            "SwitchName=a2 \\\n Nodes=n10,n11 LinkSpeed=900\n",
            [1, 1, 2],
        ),
        (
            "SwitchName=a1 Level=0 Nodes=n[08-09]\nSwitchName=a2 Level=0 Nodes=n[10-11]\n"
            "SwitchName=t Level=1 Nodes=n[08-11] Switches=a[1-2]\n",
            [1, 1, 2],
        ),
        ("BlockName=a1 Nodes=n[08-09]\nBlockName=a2 Nodes=n[10-11]\nBlockSizes=2\n", [1, 1, 2]),
        (
            "SwitchName=a1 Nodes=n[08-09]\nSwitchName=a2 Nodes=n[10-11]\n"
            "SwitchName=m Switches=a1\nSwitchName=t Switches=m,a2\n",
            [1, 1, 2, 2, 3],
        ),
    ],
)
def test_slurm(imported, text, tiers):
    found = imported(text, gpus=8)
    assert found.hosts == ["n08", "n09", "n10", "n11"]
    assert found.fabric.gpu_nics("n11") == [(3,)] * 8
    assert found.fabric.graph.tier.tolist() == tiers
    assert len(set(found.fabric.graph.pod[-1])) == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("SwitchName=a Nodes=n1\nSwitchName=t Switches=a,b\n", "in:2: no line gives the switch b"),
        ("SwitchName=a Switches=b\nSwitchName=b Switches=a\n", "switches are under each other"),
        ("SwitchName=a Nodes=n[1-9999999]\n", "in:1: more than 1,000,000 hosts"),
        ('{"lldp": {\n"interface": [}', "in:2: not valid JSON"),
        ('{"lldp": {"interface": [7, {"e": {"chassis": 1, "port": []}}]}}', "found no cable"),
        ('{"PORT": {"Ethernet0": {"speed": "fast"}}}', "in: 'fastMbps' is not a rate"),
        (lldp_table() * 2, "in:7: a second table, with no prompt"),
    ],
)
def test_a_bad_file_gets_place_and_cause(imported, text, message):
    with pytest.raises(InputError, match=message):
        imported(text)
