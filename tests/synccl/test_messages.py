"""Send and receive."""

import time

import numpy as np
import pytest

from synccl import CommunicationError
from tests.support.processes import eventually
from tests.support.ranks import each, group, ranks


@pytest.mark.parametrize("connections", [1, 3])
def test_large_messages_cross_each_other_and_a_collective(connections):
    def program(comm):
        right, left = (comm.rank + 1) % 3, (comm.rank - 1) % 3
        sizes = (3_000_001, 0, 5, 400_000)
        sends = [comm.start_send(np.arange(size) + comm.rank, right) for size in sizes]
        assert comm.all_reduce(np.ones(1)) == 3
        for size in sizes:
            assert comm.receive(into := np.zeros((size, 2), int)[:, 0], left) == left
            assert np.array_equal(into, np.arange(size) + left)
        return [send.result() for send in sends]

    assert ranks(3, program, connections=connections) == [[1] * 4, [2] * 4, [0] * 4]


def test_tags_may_be_received_in_another_order_and_from_any_rank():
    def program(comm):
        if comm.rank:
            for number, tag in enumerate((7, 7, 3)):
                comm.send(np.full(200_000, 10 * comm.rank + number), 0, tag)
            return None
        into = np.zeros(200_000, int)
        return [(comm.receive(into, tag=tag), into[-1]) for tag in (3, 3, 7, 7, 7, 7)]

    heard = ranks(3, program, connections=2)[0]
    for rank in (1, 2):
        assert [value - 10 * rank for source, value in heard if source == rank] == [2, 0, 1]


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        (np.zeros(5), "rank 1 sent 5 × float64 where 4 × float64 were due"),
        (np.zeros(4, int), "rank 1 sent 4 × int64 where"),
        (None, "rank 1 has left the group"),
    ],
)
def test_a_wrong_or_missing_message_names_its_sender(sent, cause):
    def program(comm):
        if comm.rank == 0:
            comm.receive(np.zeros(4), 1)
        elif sent is not None:
            comm.send(sent, 0)

    assert cause in str(ranks(2, program)[0])


def test_ranks_that_both_wait_time_out():
    errors = ranks(2, lambda comm: comm.receive(np.zeros(1), 1 - comm.rank), timeout=1)
    assert all("was not heard within 1 s" in str(error) for error in errors)


def test_the_end_of_a_stalled_pipeline_is_named():
    with group("---", timeout=1) as comms:
        errors = each(lambda comm: comm.receive(np.zeros(1), comm.rank + 1), comms[:2])
    assert all(str(error).startswith("rank 2 was not heard") for error in errors)
    assert all(str(error).count("while") == 1 for error in errors)


def test_a_receive_may_be_posted_long_before_it_is_due():
    def program(comm):
        stop = comm.start_receive(np.zeros(1), 1) if comm.rank == 0 else None
        for _ in range(15):
            time.sleep(0.1)
            comm.barrier()
        return stop.result() if stop else comm.send(np.ones(1), 0)

    assert ranks(2, program, timeout=1) == [1, None]


def test_a_send_to_a_rank_that_left_fails():
    with group("--") as (first, second):
        each(lambda c: c.receive(np.zeros(1)) if c.rank else c.send(np.ones(1), 1), [first, second])
        second.close()
        with pytest.raises(CommunicationError, match="rank 1 has left"):
            first.send(np.ones(1), 1)


def test_a_callback_that_would_wait_for_its_own_thread_is_told_so(caplog):
    with group("--") as (first, second):
        first.start_receive(np.zeros(1)).add_done_callback(lambda _: first.receive(np.zeros(1)))
        second.send(np.ones(1), 0)
        eventually(lambda: "may start others, but not wait" in caplog.text)
