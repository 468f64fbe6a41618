import pytest

from isn_controller.errors import InputError
from isn_controller.topology.summary import summarise
from tests.support.cabling_tables import RAIL_NICS, rail_cabling_csv

CABLES = [("n1", "rail0", "l1", "swp1"), ("l1", "swp9", "s1", "swp2")]


@pytest.mark.parametrize(
    ("header", "row"),
    [
        (
            "side_a_device,side_a_type,side_a_name,side_b_device,side_b_type,side_b_name,type",
            "{0},dcim.interface,{1},{2},dcim.interface,{3},aoc",
        ),
        ("ID,Label,Side A,Termination A,Side B,Termination B", "7,,{0},{1},{2},{3}"),
        (
            "ID,Termination A,Termination B,Device A,Device B,Rack A,Rack B,Site A,Site B,Type",
            "7,{1},{3},{0},{2},r1,r2,x,x,",
        ),
        ("Device A,Interface A,Device B,Interface B,Reachable", "{0},{1},{2},{3},True"),
        ("StartDevice,StartPort,EndDevice,EndPort,VlanID,VlanMode", "{0},{1},{2},{3},7,Access"),
        ("Cabling, hall 2\n\nA-End Device;A-End Port;Z-End Device;Z-End Port", "{0};{1};{2};{3}"),
        ("Device\tPort\tPeer Port\tPeer Device", "{0}\t{1}\t{3}\t{2}"),
        ("dst_port,src_port,src,dst", "{3},{1},{0},{2}"),
        ("Name,Host,NIC,Switch,Switch Port,Length (m)", "c1,{0},{1},{2},{3},2"),
        ("device1,interface1,device2,interface2", "{0},{1},{2},{3}"),
        ("From,To", "{0}:{1},{2}:{3}"),
    ],
)
def test_each_form_of_table_gives_the_same_cables(imported, header, row):
    found = imported("\n".join([header, *(row.format(*cable) for cable in CABLES)]))
    assert found.cables == {"l1:swp1 n1:rail0", "l1:swp9 s1:swp2"}
    assert found.hosts == ["n1"]


@pytest.mark.parametrize(
    ("header", "cell", "gbps"),
    [
        ("StartDevice,StartPort,EndDevice,EndPort,BandWidth", "100", 0.1),
        ("a,a port,b,b port,Speed (Gbps)", "1000", 1000),
        ("a,a port,b,b port,speed", "400", 400),
        ("a,a port,b,b port,speed", "400000", 400),
        ("a,a port,b,b port,rate", "200GBASE-SR4", 200),
    ],
)
def test_rates(imported, header, cell, gbps):
    found = imported(f"{header}\nn1,rail0,l1,swp1,{cell}\n")
    assert found.topology.links[0].rate_bps == gbps * 1e9


def test_a_netbox_site_has_more_than_data_cables(imported):
    found = imported(
        "side_a_device,side_a_type,side_a_name,side_b_device,side_b_type,side_b_name,status\n"
        "n1,dcim.interface,Slot 1,x1,dcim.frontport,01,connected\n"
        "x1,dcim.rearport,Rear 1,x2,dcim.rearport,Rear 7,connected\n"
        "l1,dcim.interface,swp1,x2,dcim.frontport,07,connected\n"
        "l1,dcim.interface,swp5,x2,dcim.frontport,08,connected\n"
        "n1,dcim.powerport,A,pdu,dcim.poweroutlet,1,connected\n"
        "n1,dcim.interface,iDRAC,m1,dcim.interface,swp1,connected\n"
        "l1,dcim.interface,eth0,m1,dcim.interface,swp2,connected\n"
        "n2,dcim.interface,p1,L1,dcim.interface,swp2,planned\n"
    )
    downs = {name: link.down for name, link in found.links.items()}
    assert downs == {"l1:swp1 n1:Slot_1": False, "l1:swp2 n2:p1": True}
    assert "follows them): l1:swp5" in found.notes


def test_an_empty_rate_is_like_the_others(imported):
    found = imported("from,to,speed\nn1:rail0,l1:swp1,4E+05\nn1:rail1,l1:swp2,\n")
    assert [link.rate_bps for link in found.topology.links] == [400e9, 400e9]


def test_names_with_spaces_stay_apart_in_any_alphabet(imported):
    found = imported("from,to\n北 一:rail0,l1:swp1\n南 一:rail0,l1:swp2\n")
    assert found.hosts == ["北_一", "南_一"]


def test_a_fabric_that_is_all_planned_is_up(imported):
    found = imported("from,to,status\nn1:rail0,l1:swp1,Planned\n")
    assert not found.topology.links[0].down


def test_a_breakout_cable(imported):
    found = imported('Device A,Termination A,Device B,Termination B\nl1,swp1,n1,"rail0,rail1"\n')
    assert found.cables == {"l1:swp1/1 n1:rail0", "l1:swp1/2 n1:rail1"}


def test_addresses_and_roles_in_a_spreadsheet(imported):
    found = imported(
        "Switch,Port,Server,NIC,IP address,Network\n"
        "l1,1,a,p1,172.16.0.5/24,Compute\n"
        "l1,2,a,p2,172.16.9.5,Storage\n"
    )
    assert found.ips == {"a:p1": "172.16.0.5", "a:p2": "172.16.9.5"}
    assert found.fabric.roles == ["gpu", "storage"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ID,Termination A,Termination B\n1,eth0,swp1\n", "in:2: .* add the columns Device A"),
        ("termination_a_type,termination_a_id\nx,1\n", "in:1: .* add the columns Device A"),
        ("a,a port,b,b port\nn1,e0,l1,1\n,e1,l1,2\n", "in:3: 'e1' has no device"),
        ("from,to\nn1:e0,l1:1\nn2:e0,l1:1\n", "in:3: port l1:1 is already used on line 2"),
        ("from,to,speed\nn1:e0,l1:1,7\n", "in:2: rate 7 has no unit"),
        ("from,to,ip\nn1:e0,l1:1,10.0.0\n", "in:2: '10.0.0' is not an IPv4 address"),
    ],
)
def test_a_bad_table_gets_line_and_cause(imported, text, message):
    with pytest.raises(InputError, match=message):
        imported(text)


def test_a_rail_cluster_with_a_front_end(imported):
    found = imported(rail_cabling_csv(33))
    fabric = found.fabric
    assert [fabric.nics[nic].name for (nic,) in fabric.gpu_nics("gpu0033")] == list(RAIL_NICS)
    summary = summarise(fabric)
    assert (summary.gpus, summary.switches_by_tier, summary.warnings) == (264, [18, 34], [])
    assert summary.oversubscription == 1
    assert "33 hosts with 8 GPUs on 8 ports" in found.notes


def rails(lacking):
    rows = [f"n{n}:rail{r},l{r}:swp{n}" for n in (1, 2, 3) for r in range(4)]
    rows += [f"l{r}:swp9,s1:swp{r + 1}" for r in range(4)]
    return "\n".join(["from,to", *(row for row in rows if row.split(",")[0] not in lacking)])


@pytest.mark.parametrize("gpus", [None, 4])
def test_a_missing_cable_moves_no_gpu_to_another_rail(imported, gpus):
    found = imported(rails(["n2:rail1"]), gpus)
    names = [found.fabric.nics[nic].name for (nic,) in found.fabric.gpu_nics("n2")]
    assert names == ["rail0", "rail1", "rail2", "rail3"]
    assert "with no cable, since the other hosts have such a NIC: n2:rail1" in found.notes
    assert not any("n2:rail1" in cable for cable in found.cables)


def test_a_host_with_half_the_nics_is_of_another_kind(imported):
    assert len(imported(rails(["n2:rail2", "n2:rail3"])).fabric.host_nics["n2"]) == 2


def test_a_label_with_a_hash_is_a_cable_and_a_row_that_is_remarked_out_is_noted(imported):
    rows = ["#2,n1,rail0,l1,swp1", "#N/A,n2,rail0,l1,swp2", "#C3,n3,rail0,l1,swp3", "# hall 2"]
    found = imported("\n".join(["Cable,Device A,Port A,Device B,Port B", *rows]))
    assert found.hosts == ["n1", "n2"] and "as they begin with #: #C3\n" in found.notes


@pytest.mark.parametrize(
    ("title", "cell", "is_down"),
    [
        *(("Status", cell, True) for cell in ("notconnect", "errdisabled", "Admin down")),
        ("Status", "Inactive", True),
        ("Reachable", "False", True),
        ("Status", "Default", False),
    ],
)
def test_words_for_a_cable_that_is_out_of_service(imported, title, cell, is_down):
    found = imported(f"from,to,{title}\nn1:rail0,l1:swp1,\nn2:rail0,l1:swp2,{cell}\n")
    assert [link.down for link in found.topology.links] == [False, is_down]
    assert ("taken to be up whose status is" in found.notes) != is_down


def test_planned_cables_are_down_though_they_have_a_file_of_their_own(imported):
    live, planned = "from,to\nn1:rail0,l1:swp1", "from,to,status\nn2:rail0,l1:swp2,planned"
    found = imported({"live.csv": live, "more.csv": planned})
    assert [link.down for link in found.topology.links] == [False, True]


def test_a_vast_graph_is_refused_before_graphviz_sees_it(imported):
    with pytest.raises(InputError, match="limit of 16 MiB"):
        imported({"in.dot": "graph G {\n" + '"a":"1" -- "b":"1"\n' * 900_000 + "}"})
