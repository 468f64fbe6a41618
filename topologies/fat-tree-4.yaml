# The k=4 fat tree: 16 hosts and three tiers. Its links are slow so that two cores can emulate it.
version: 1
clos: {pods: 4, leaves: 2, spines: 2, cores: 4, hosts_per_leaf: 2, rate: 8Mbps}
