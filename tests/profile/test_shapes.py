import random
from collections import Counter
from itertools import pairwise, permutations

import pytest

from isn_tools.profile.shapes import find_shapes


def ring(hosts, size=100):
    return [(a, b, size) for a, b in pairwise([*hosts, hosts[0]])]


def mesh(hosts, size=100):
    return [(a, b, size / (len(hosts) - 1)) for a, b in permutations(hosts, 2)]


def pipeline(hosts, size=100):
    return [(*pair, size / 2) for a, b in pairwise(hosts) for pair in ((a, b), (b, a))]


def incast(hosts, size=100):
    return [(host, hosts[0], size) for host in hosts[1:]]


def shapes_of(sends, noise=0.0, seed=0):
    rng, traffic = random.Random(seed), Counter()
    rng.shuffle(sends := list(sends))
    for src, dst, size in sends:
        traffic[f"h{src}", f"h{dst}"] += size * rng.uniform(1 - noise, 1 + noise)
    shapes = find_shapes(traffic)
    return {pattern.value: size for pattern, size in shapes.amounts.items()}, " ".join(shapes.notes)


MAKERS = {"ring": ring, "all-to-all": mesh, "pipeline": pipeline, "incast": incast}
MIXES = [
    *({name: 100} for name in MAKERS),
    {"ring": 100, "all-to-all": 60},
    {"ring": 100, "pipeline": 60},
    {"ring": 100, "incast": 40},
    {"all-to-all": 100, "incast": 40},
    {"ring": 100, "all-to-all": 60, "incast": 30},
]


@pytest.mark.parametrize("count", [4, 5, 8, 32])
@pytest.mark.parametrize("mix", MIXES, ids="+".join)
def test_patterns_are_found_in_any_order_of_hosts_amid_noise_and_chatter(mix, count):
    for seed in range(5):
        hosts = random.Random(seed).sample(range(count), count)
        sends = [each for name, size in mix.items() for each in MAKERS[name](hosts, size)]
        chatter = [*mesh(hosts, 0.5), *((host, "logger", 0.02) for host in hosts)]
        assert shapes_of(sends + chatter, 0.03, seed)[0] == pytest.approx(mix, rel=0.1)


ROWS = [range(start, start + 4) for start in range(0, 16, 4)]
COLUMNS = [range(start, 16, 4) for start in range(4)]


def each(make, groups, size=100):
    return [send for group in groups for send in make(group, size)]


@pytest.mark.parametrize(
    ("sends", "amounts", "note"),
    [
        (ring(range(2)), {"ring": 100}, "Between 2 hosts"),
        (mesh(range(2)), {"ring": 100}, "an all-to-all and a pipeline look alike"),
        (incast(range(2)), {"incast": 100}, "Between 2 hosts"),
        (ring(range(3)), {"ring": 100}, ""),
        (incast(range(3)), {"incast": 100}, "goes to h0"),
        (mesh(range(3)), {"all-to-all": 100}, "On 3 hosts"),
        (pipeline(range(3)), {"pipeline": 100}, "with replies"),
        (ring([0, 0, 1, 1, 2, 2, 3, 3]), {"ring": 100}, ""),
        (ring(range(6)) + ring([0, 2, 1, 4, 3, 5]), {"ring": 200}, "Several rings"),
        (ring(range(6)) + ring(range(6)[::-1]), {"ring": 200}, "both ways"),
        (each(ring, ROWS), {"ring": 100}, "4 groups of 4 hosts"),
        (each(ring, ROWS) + each(pipeline, COLUMNS, 20), {"ring": 100, "pipeline": 20}, "groups"),
        (each(mesh, ROWS) + each(ring, COLUMNS, 50), {"all-to-all": 100, "ring": 50}, "groups"),
        (ring(range(5))[:-1], {"pipeline": 100}, "one way"),
        (incast(range(5)) + [(0, i, 100) for i in range(1, 5)], {"incast": 100}, "50% of"),
        ([(0, i, 100) for i in range(1, 5)], {}, "none of the four"),
        ([(i, i ^ bit, 100) for i in range(8) for bit in (1, 2, 4)], {}, "none of the four"),
        (each(pipeline, [(i, i // 2) for i in range(2, 16)]), {}, "none of the four"),
    ],
)
def test_what_coincides_or_fits_nothing_is_said(sends, amounts, note):
    found, notes = shapes_of(sends)
    assert found == pytest.approx(amounts) and note in notes


def test_an_uneven_exchange_is_one_all_to_all():
    for seed in range(5):
        found, _ = shapes_of(mesh(range(16)) + ring(range(16)), 0.0, seed)
        assert found == pytest.approx({"all-to-all": 100, "ring": 100})
        assert shapes_of(mesh(range(16)), 0.8, seed)[0] == pytest.approx({"all-to-all": 100}, 0.1)
