"""The log of a training job of any size, in the form of NCCL 2.26, and its true connections.

A host is one tensor-parallel group. The job has a communicator of all ranks, and splits of it for
data and pipeline parallelism. As in NCCL, other threads connect them after all are made.
"""

from collections import Counter


def write_job_log(path, hosts, gpus=8, stages=4, channels=4):
    """Write the log of `len(hosts) * gpus` ranks. GPU n has the device `mlx5_n`.

    Returns a count of the connections by (host, device, host, device, use).
    """
    assert len(hosts) % stages == 0
    connections = Counter()
    with path.open("w") as file:
        for host in range(len(hosts)):
            for gpu in range(gpus):
                rank = _Rank(hosts, host, gpu, gpus, connections)
                rank.run(stages, channels)
                file.writelines(rank.lines)
    return connections


class _Rank:
    def __init__(self, hosts, host, gpu, gpus, connections):
        self.hosts = hosts
        self.host = host
        self.gpu = gpu
        self.gpus = gpus
        self.connections = connections
        self.pid = self.thread = 4000 + gpu
        self.lines = []

    def say(self, text):
        head = f"{self.hosts[self.host]}:{self.pid}:{self.thread} [{self.gpu}]"
        self.lines.append(f"{head} NCCL INFO {text}\n")

    def run(self, stages, channels):
        address = f"bond0:172.16.{self.host // 250}.{self.host % 250 + 1}<0>"
        devices = " ".join(f"[{n}]mlx5_{n}:1/RoCE" for n in range(self.gpus))
        self.say(f"Bootstrap: Using {address}")
        self.say("NCCL version 2.26.2+cuda12.4")
        self.say(f"NET/IB : Using {devices} [RO]; OOB {address}")
        count = len(self.hosts)
        replicas = count // stages
        stage, replica = divmod(self.host, replicas)
        data = range(stage * replicas, (stage + 1) * replicas)
        pipeline = range(replica, count, replicas)
        self.init(0, self.host * self.gpus + self.gpu, count * self.gpus, "commId 0x5eed")
        split = "parent 0x55a0 splitCount {} color {} key 0"
        self.init(1, replica, replicas, split.format(1, stage * self.gpus + self.gpu))
        self.init(2, stage, stages, split.format(2, replica * self.gpus + self.gpu))
        self.world_rings()
        ring = {(replica, (replica + 1) % replicas), ((replica - 1) % replicas, replica)}
        self.connect(data, ring, channels, "rings")
        edges = [(child, child // 2) for child in (replica, 2 * replica, 2 * replica + 1)]
        tree = {pair for a, b in edges if a < replicas for pair in ((a, b), (b, a))}
        tree = {(a, b) for a, b in tree if (a + 1) % replicas != b}
        self.connect(data, tree, channels, "trees")
        near = [other for other in (stage - 1, stage + 1) if 0 <= other < stages]
        self.connect(pipeline, {(stage, n) for n in near} | {(n, stage) for n in near}, 2, "p2p")

    def init(self, number, rank, size, origin):
        self.thread += 100
        call = "ncclCommSplit" if number else "ncclCommInitRankConfig"
        comm = (
            f"{call} comm 0x55a{number} rank {rank} nranks {size} cudaDev {self.gpu} "
            f"nvmlDev {self.gpu} busId {self.gpu + 1}b000 {origin}"
        )
        self.say("Using network IB")
        self.say(f"{comm} - Init START")
        self.say(f"Setting affinity for GPU {self.gpu} to ffff,ffffffff")
        self.say("Trees " + " ".join(f"[{n}] -1/-1/-1->{rank}->-1" for n in range(16)))
        self.say("P2P Chunksize set to 131072")
        self.say("16 coll channels, 16 collnet channels, 0 nvls channels, 16 p2p channels")
        self.say(f"{comm} - Init COMPLETE")

    def world_rings(self):
        """Channel n enters each host at GPU n, and leaves from the GPU before it by PXN."""
        self.thread += 100
        count, gpus, gpu = len(self.hosts), self.gpus, self.gpu
        rank, after = self.host * gpus + gpu, (gpu + 1) % gpus
        for channel in range(2 * gpus):
            rail = channel % gpus
            start = f"Channel {channel:02}/0 :"
            via = f"via NET/IB/{rail}"
            if rail == gpu:
                before = (gpu - 1) % gpus
                src = (self.host - 1) % count * gpus + before
                self.say(f"{start} {src}[{before}] -> {rank}[{gpu}] [receive] {via}/GDRDMA")
            host = (self.host + 1) % count if rail == after else self.host
            link = f"{start} {rank}[{gpu}] -> {host * gpus + after}[{after}]"
            if rail == after:
                self.say(f"{link} [send] {via}({self.host * gpus + rail})/GDRDMA")
                self.connections[self.hosts[self.host], rail, self.hosts[host], rail, "rings"] += 1
            else:
                self.say(f"{link} via P2P/CUMEM")
        self.say("Connected all rings, use ring PXN 1 GDR 1")

    def connect(self, members, pairs, channels, use):
        self.thread += 100
        gpu = self.gpu
        slot, flags = (1, "GDRDMA/Shared") if use == "p2p" else (0, "GDRDMA")
        for channel in range(channels):
            for src, dst in sorted(pair for pair in pairs if pair[0] != pair[1]):
                way = "send" if members[src] == self.host else "receive"
                link = f"Channel {channel:02}/{slot} : {src}[{gpu}] -> {dst}[{gpu}]"
                self.say(f"{link} [{way}] via NET/IB/{gpu}/{flags}")
                if way == "send":
                    peer = self.hosts[members[dst]]
                    self.connections[self.hosts[self.host], gpu, peer, gpu, use] += 1
        if use != "p2p":
            self.say(f"Connected all {use}")
