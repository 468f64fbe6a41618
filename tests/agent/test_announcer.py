"""The agent's LLDP, in a network namespace of its own."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from isn_agent import lldp
from tests.support.processes import ROOT, run, started

NETWORK = """link add eth0 up type veth peer name far0
link add eth1 up type veth peer name far1
address add 10.0.0.1/24 dev eth0
address add 10.0.1.1/24 dev eth1
link set far0 up
link set far1 up
link set lo up"""


def overhear(path):
    """Speak as a stranger on one cable and as ISN's switch on the other; print what comes back."""
    subprocess.run(["ip", "-batch", "-"], input=NETWORK, text=True, check=True)
    serve, pipe = ["isn-agent", "serve", "--socket", path], subprocess.PIPE
    with started(*serve, "--no-lldp", stderr=pipe) as agent:
        assert "no controller" in agent.stderr.readline()
        assert "88cc" not in Path("/proc/net/packet").read_text()
    sock = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(lldp.ETHER_TYPE))
    sock.settimeout(20)
    with started(*serve, stderr=pipe) as agent:
        assert "no controller" in agent.stderr.readline()
        for name, description in (("far0", "a stranger"), ("far1", lldp.SWITCH)):
            frame = lldp.encode(lldp.Advert("c", "1", 9, description=description), b"\2abcde")
            sock.sendto(frame, (name, lldp.ETHER_TYPE))
        ttl = None
        while ttl != 0:
            frame, (name, *_) = sock.recvfrom(2000)
            if name.startswith("far"):
                advert = lldp.decode(frame)
                print(json.dumps([name, advert.port, ttl := advert.ttl, advert.addresses]))
                if ttl:
                    agent.terminate()


@pytest.mark.root
def test_it_answers_only_isns_switches_and_takes_its_word_back(tmp_path):
    command = [sys.executable, "-m", "tests.agent.test_announcer", tmp_path / "agent.sock"]
    done = run("/usr/bin/unshare", "--net", *command, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    heard = list(map(json.loads, done.stdout.splitlines()))
    assert heard == [["far1", "eth1", 120, ["10.0.1.1"]], ["far1", "eth1", 0, []]]


if __name__ == "__main__":
    overhear(sys.argv[1])
