# Eight hosts under two leaves, with half as much uplink as they can fill.
version: 1
clos: {leaves: 2, spines: 2, hosts_per_leaf: 4, rate: 25Mbps}
