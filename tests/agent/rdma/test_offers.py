import asyncio
from types import SimpleNamespace

import pytest

from isn.v1.agent_pb2 import PortOffer
from isn_agent.rdma import offers
from isn_agent.rdma.messages import Facts
from isn_agent.rdma.offers import Asker, Offers, Question


class Rank:
    """Its controller offers at once, unless it is mute. A label is request * 100 + index."""

    def __init__(self):
        self.now = 100.0
        self.requests = []
        self.mute = False
        self.offers = Offers(self._send)
        self._asker = Asker(uid=0)

    def _send(self, request):
        self.requests.append(request)
        if not self.mute:
            asyncio.get_running_loop().call_soon(self.offer, request)
        return True

    def offer(self, request):
        self.offers.take(
            PortOffer(request=request.id, index=index, flow_label=request.id * 100 + index)
            for index in range(request.count)
        )

    def ask(self, dst="b", in_init=4, budget=1.75):
        facts = Facts("dev0", 1, "mlx5", "Ethernet", "RoCE_v2", "a", dst, 17, 18, 4096, 0, 0)
        question = Question(facts, 1, 0.0, in_init, budget)
        answer = asyncio.run(self.offers.answer(self._asker, question, self.now))
        return answer.label or answer.reason


@pytest.fixture
def rank(monkeypatch):
    made = Rank()
    monkeypatch.setattr(offers, "time", SimpleNamespace(monotonic=lambda: made.now))
    return made


def test_a_group_has_at_most_sixteen(rank):
    assert [rank.ask(in_init=20 - made) for made in range(20)] == [
        *range(100, 116),
        *range(200, 204),
    ]
    assert [request.ordinal for request in rank.requests] == [0, 1]


def test_old_offers_are_not_used(rank):
    assert rank.ask() == 100
    rank.now += 1.4
    assert rank.ask() == 101
    rank.now += 0.2
    assert rank.ask() == 200


def test_offers_end_with_their_stream(rank):
    rank.ask()
    rank.offers.stream_ended()
    assert rank.ask() == 200


@pytest.mark.parametrize(("budget", "label"), [(1.75, 300), (0.9, 101)])
def test_coming_back_to_a_peer_asks_again_while_there_is_time(rank, budget, label):
    assert [rank.ask("b"), rank.ask("c"), rank.ask("b", budget=budget)] == [100, 200, label]


def test_with_the_budget_spent_it_asks_only_for_later_queue_pairs(rank):
    rank.mute = True
    assert rank.ask(in_init=1, budget=0.2) == offers.BUDGET_SPENT
    assert not rank.requests
    assert rank.ask(budget=0.2) == offers.BUDGET_SPENT
    rank.offer(*rank.requests)
    assert rank.ask(budget=0.2) == 100


def test_a_users_requests_are_limited(rank, monkeypatch):
    monkeypatch.setattr(offers, "_REQUEST_BURST", 2)
    assert [rank.ask(dst) for dst in "bc"] == [100, 200]
    assert "times a second" in rank.ask("d")
