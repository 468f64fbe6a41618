"""A fabric whose NICs are loopback addresses."""

TOPOLOGY = """
version: 1
switches: [{{name: s, dpid: 1}}]
hosts:
  - {{name: a, nics: [{{name: lo, ip: 127.0.0.2}}]}}
  - {{name: b, nics: [{{name: lo, ip: 127.0.0.3}}]}}
  - {{name: c, nics: [{{name: lo, ip: 127.0.0.4}}]}}
links:
  - {{endpoints: ["a:lo", "s:1"], rate: {rate}}}
  - {{endpoints: ["b:lo", "s:2"], rate: {rate}}}
  - {{endpoints: ["c:lo", "s:3"], rate: {rate}}}
"""


def write_topology(folder, rate):
    (path := folder / "loopback.yaml").write_text(TOPOLOGY.format(rate=rate))
    return path
