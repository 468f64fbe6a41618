# Rail-optimised: four hosts of two NICs. NIC n of each host goes to a leaf of rail n.
version: 1
clos: {leaves: 4, spines: 2, hosts_per_leaf: 2, rails: 2, rate: 25Mbps}
