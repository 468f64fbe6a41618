"""The library's session, with a cheaper way to wait for an answer.

Its own registers the socket anew for each request, which is most of a request's cost. It also waits
by `wait_for`, which before Python 3.12 can swallow a task's cancellation.
"""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

from gufo.snmp.aio import SnmpSession

_Result = TypeVar("_Result")


class Session(SnmpSession):
    _waiting: tuple[asyncio.Future[Any], Callable[[], Any]] | None = None
    _loop: asyncio.AbstractEventLoop | None = None

    def stop_reading(self) -> None:
        """Until this is called, the event loop keeps the session and its socket."""
        if self._loop:
            self._loop.remove_reader(self._fd)
            self._loop = None

    async def _recv(self, receiver: Callable[[], _Result]) -> _Result:
        if not self._loop:
            self._loop = asyncio.get_running_loop()
            self._loop.add_reader(self._fd, self._read)
        answer: asyncio.Future[_Result] = self._loop.create_future()
        self._waiting = answer, receiver
        timer = self._loop.call_later(self._timeout, _expire, answer)
        try:
            return await answer
        finally:
            timer.cancel()
            self._waiting = None

    def _read(self) -> None:
        if not self._waiting or self._waiting[0].done():  # a late answer; the next request drops it
            self.stop_reading()
            return
        answer, receiver = self._waiting
        try:
            answer.set_result(receiver())
        except BlockingIOError:
            pass
        except Exception as error:
            answer.set_exception(error)


def _expire(answer: asyncio.Future[Any]) -> None:
    if not answer.done():
        answer.set_exception(TimeoutError())
