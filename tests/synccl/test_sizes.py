"""The sizes that ranks announce, as their agent sees them."""

import json
import random
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import cycle, groupby, islice

import numpy as np
import pytest

from synccl import Communicator
from synccl.net.sizes import SmoothedSize
from tests.support.processes import eventually, free_port

MB = 1 << 20


def announced(sizes):
    smoothed = SmoothedSize()
    return [smoothed.add(size) for size in sizes]


@pytest.mark.parametrize(
    "buckets",
    [
        [1, 25],
        [1, 25, 25, 25, 7],
        [1, 1, 100],
        [2000] + [25] * 99,
        [4] * 10 + [64] * 10,
        [4] * 50 + [64] * 50,
    ],
    ids=["two", "DDP", "skewed", "embedding", "runs", "long runs"],
)
def test_repeating_buckets_settle_on_one_size(buckets):
    sizes = announced(size * MB for size in islice(cycle(buckets), 5000))
    assert len(set(sizes[1000:])) == 1
    assert len(list(groupby(sizes))) <= 8


def test_noise_changes_a_size_seldom():
    rng = random.Random(0)
    sizes = announced(rng.randint(MB // 2, 3 * MB // 2) for _ in range(5000))
    assert len(list(groupby(sizes))) <= 3


@pytest.mark.parametrize("factor", [0.001, 0.5, 2, 1000])
@pytest.mark.parametrize("before", [1, 40, 47, 1000])
def test_a_lasting_change_is_followed(before, factor):
    sizes = announced([MB] * before + [int(MB * factor)] * 200)
    assert set(sizes[before + 48 :]) == {int(MB * factor)}


def test_the_agent_hears_of_a_lasting_change_and_not_of_each_bucket(tmp_path, monkeypatch):
    monkeypatch.setenv("ISN_AGENT", str(tmp_path / "a"))
    meeting = f"127.0.0.1:{free_port()}"
    heard = {"127.0.0.2": [], "127.0.0.3": []}

    def accept():
        with suppress(OSError):
            while True:
                threading.Thread(target=listen, args=server.accept()[:1], daemon=True).start()

    def listen(sock):
        with suppress(OSError), sock:
            for message in map(json.loads, sock.makefile()):
                for intent in message.get("intents", ()):
                    heard[intent["src"]].append(intent["size_bytes"])

    def rank(number):
        address = f"127.0.0.{2 + number}"
        with Communicator(number, 2, meeting, address=address, timeout=30) as comm:
            for sizes, mean in (([20_000, 60_000], 40_000), ([200_000, 600_000], 400_000)):
                for size in sizes * 32:
                    comm.all_to_all(np.zeros(2 * size, np.uint8))
                eventually(lambda mean=mean: heard[address][-1:] == [mean], 10)

    with socket.socket(socket.AF_UNIX) as server, ThreadPoolExecutor(2) as pool:
        server.bind(str(tmp_path / "a"))
        server.listen()
        threading.Thread(target=accept, daemon=True).start()
        list(pool.map(rank, range(2)))
    assert all(len(sizes) <= 4 for sizes in heard.values())
