# Two leaves, four spines and eight hosts; non-blocking. The lab runs it at these rates.
version: 1
clos: {leaves: 2, spines: 4, hosts_per_leaf: 4, rate: 25Mbps}
