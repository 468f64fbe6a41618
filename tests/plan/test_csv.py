from pathlib import Path

import pytest

from isn_controller.errors import InputError
from isn_controller.topology.headers import Protocol
from isn_tools.plan.csv_flows import read_csv
from isn_tools.plan.traffic import Demand
from tests.support.fabrics import clos

FABRIC = clos(leaves=2, spines=2, hosts_per_leaf=2, rails=2)
CLEAN = """\
src,dst,job,bytes,weight,demand,protocol,src_port
h1:eth0,h2:eth1,a,2000000,1.5,2.5Gbps,udp,5001
10.0.2.1,h2:eth0,,,,,,
"""


def read(text):
    return read_csv(Path("f.csv"), text, FABRIC).flows


def test_all_columns_are_read():
    assert read(CLEAN) == [
        Demand(0, 3, "a", "a", 2e6, 1.5, 2.5e9, Protocol.UDP, 5001, protocol_stated=True),
        Demand(1, 2, "default", "default"),
    ]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ", "),
        "sep=;\n" + CLEAN.replace(",", ";").replace("1.5", "1,5").replace("2.5", "2,5"),
        CLEAN.replace(",", ";").replace("2000000", "2.000.000"),
        "Flows of job a, Monday\n,,,\n" + CLEAN.replace("\n", "\n\n,,,\n# a remark\n"),
        CLEAN.replace("src,dst", "Source, DST ")
        .replace("src_port", "Src Port")
        .replace("udp", "UDP"),
        CLEAN.replace("h1:eth0", "H1:ETH0"),
        CLEAN.replace("2000000", '"2,000,000"').replace("5001", "5001.0"),
        CLEAN.replace("2000000", "2 MB"),
        CLEAN.replace("2000000", "2E+06"),
        CLEAN.replace(",,,,,,", ""),
        CLEAN.replace("src_port", "src_port,remark"),
    ],
)
def test_other_ways_of_writing_it_mean_the_same(text):
    assert read(text) == read(CLEAN)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("h1:eth0", "h1"), ":2: host h1 has 2 NICs; name one of h1:eth0, h1:eth1"),
        (CLEAN.replace("10.0.2.1", "x9"), ":3: unknown host 'x9'"),
        (CLEAN.replace("10.0.2.1", ""), ":3: src is empty"),
        (CLEAN.replace("10.0.2.1", "h2:eth0"), ":3: src and dst are the same NIC"),
        (CLEAN.replace("2000000", "-1"), ":2: bytes -1 is negative"),
        (CLEAN.replace("2000000", "NaN"), ":2: bytes 'NaN' is not a number"),
        (CLEAN.replace("2000000", "2Gb"), ":2: size 2Gb could be bits or bytes"),
        (CLEAN.replace("2000000", "2,000,000"), ":2: 10 cells under 8 columns"),
        (
            CLEAN.replace(",", ";").replace("2000000", "2.000"),
            ":2: 2.000 could be a thousand times",
        ),
        (CLEAN.replace("2.5Gbps", "25"), ":2: rate 25 has no unit"),
        (CLEAN.replace("udp", "ib"), ":2: protocol 'ib' is neither"),
        (CLEAN.replace("weight", "wieght"), ":1: unknown column 'wieght'; call it weight"),
        (CLEAN.replace("bytes", "bytes (GB)"), ":1: unknown column 'bytes (GB)'"),
        (CLEAN.replace("job", "dst"), ":1: there are two dst columns"),
        (CLEAN.replace(",a,", ',"a,'), ":2: unexpected end of data; look for a quote"),
        ("job,src,dst\n#1,h1:eth0,h2:eth0\n", ":2: '#1' could begin a remark or a flow"),
        ("h1,h2\n", ":1: found no header"),
        ("src,dst\n", ":1: the header has no flows"),
    ],
)
def test_a_bad_file_gets_line_and_cause(text, message):
    with pytest.raises(InputError) as error:
        read(text)
    assert f"f.csv{message}" in str(error.value)
