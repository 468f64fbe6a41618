"""The HTTP routes, and who may use them. Nothing here changes the controller."""

import asyncio
import gzip
import logging
import socket
import ssl
from collections import defaultdict
from collections.abc import Awaitable, Callable
from functools import partial
from importlib.resources import files
from ipaddress import ip_address
from typing import NamedTuple

from aiohttp import web
from aiohttp.http import HttpProcessingError

from isn_common.tls import Credentials
from isn_controller.addresses import Address
from isn_controller.diagnosis.service import Diagnosis
from isn_controller.errors import MAX_NAME
from isn_controller.state.assembly import DaemonState
from isn_controller.web import snapshot
from isn_controller.web.details import render_job, render_place
from isn_controller.web.events import Journal
from isn_controller.web.metrics import Metrics
from isn_controller.web.page import Overview, render_page
from isn_controller.web.search import render_results
from isn_controller.web.throttling import Shared, Throttle, Turns
from isn_controller.web.verdicts import Verdicts

log = logging.getLogger(__name__)

#: For each route. Further requests wait their turn.
REQUESTS_PER_SECOND = 50
#: The page waits so long for its jobs' verdicts, and then shows the earlier ones.
_VERDICT_WAIT_SECONDS = 0.25
_MOST_PARTS = 256
_FILES = {"/live.js": "text/javascript", "/live.css": "text/css"}
_OPEN_ROUTES = ("/healthz", "/readyz")
_HTML, _METRICS = "text/html; charset=utf-8", "text/plain; version=0.0.4; charset=utf-8"
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; connect-src 'self'; "
    "style-src 'self' 'unsafe-inline'; img-src data:; base-uri 'none'; form-action 'none'",
    "X-Content-Type-Options": "nosniff",
    "Server": "isn",
}


class Body(NamedTuple):
    kind: str
    plain: bytes
    zipped: bytes

    @classmethod
    def of(cls, kind: str, content: bytes | str) -> "Body":
        plain = content.encode(errors="replace") if isinstance(content, str) else content
        return cls(kind, plain, gzip.compress(plain, 5))

    def response(self, request: web.Request) -> web.Response:
        headers = {"Content-Type": self.kind, "Vary": "Accept-Encoding"}
        if "gzip" in request.headers.get("Accept-Encoding", ""):
            return web.Response(body=self.zipped, headers=headers | {"Content-Encoding": "gzip"})
        return web.Response(body=self.plain, headers=headers)


class _View(NamedTuple):
    #: None unless the controller leads.
    overview: Overview | None
    body: Body
    #: By route and name: the details and searches that somebody has asked for.
    parts: dict[tuple[str, str], Body]


def _is_our_fault(record: logging.LogRecord) -> bool:
    """A malformed request has had its answer, and need not fill the log."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))


class WebServer:
    def __init__(
        self,
        state: DaemonState,
        diagnosis: Diagnosis,
        listener: socket.socket,
        tls: Credentials | None,
    ) -> None:
        self._state = state
        self._diagnosis = diagnosis
        self._leadership = state.leadership
        self._listener = listener
        self._tls = tls
        self._address = Address(*listener.getsockname()[:2])
        self.metrics, self._journal = Metrics(), Journal()
        self._view, self._scrape = Shared(self._prepare_view), Shared(self._prepare_scrape)
        #: Explaining a large job takes long, and must not hold up the search.
        self._explaining, self._looking_up = Throttle(), Throttle()
        self._verdicts = Verdicts()
        self._verdicts_turn: asyncio.Task[None] | None = None
        self._turns: dict[object, Turns] = defaultdict(lambda: Turns(REQUESTS_PER_SECOND))
        folder = files("isn_controller.web")
        self._files = {
            path: Body.of(f"{kind}; charset=utf-8", folder.joinpath(path[1:]).read_bytes())
            for path, kind in _FILES.items()
        }

    async def start(self) -> None:
        logging.getLogger("aiohttp.server").addFilter(_is_our_fault)
        app = web.Application(middlewares=[self._admit])
        app.router.add_get("/", self._page)
        app.router.add_get("/job", partial(self._part, render_job, self._explaining))
        app.router.add_get("/place", partial(self._part, render_place, self._looking_up))
        app.router.add_get("/search", partial(self._part, render_results, self._looking_up))
        for path in _FILES:
            app.router.add_get(path, self._file)
        app.router.add_get("/metrics", self._metrics)
        app.router.add_get("/healthz", self._alive)
        app.router.add_get("/readyz", self._ready)
        self._runner = web.AppRunner(
            app, access_log=None, shutdown_timeout=0.2, handler_cancellation=True
        )
        await self._runner.setup()
        if context := self._tls and self._tls.context(server=True):
            context.verify_mode = ssl.CERT_OPTIONAL  # a kubelet's probe has no certificate
        await web.SockSite(self._runner, self._listener, ssl_context=context).start()
        url = f"http{'s' * bool(context)}://{self._address}/"
        log.info("the page and the metrics are at %s", url)

    async def stop(self) -> None:
        await self._runner.cleanup()

    @web.middleware
    async def _admit(
        self, request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        refusal = "" if request.path in _OPEN_ROUTES else self._why_not(request)
        await self._turns[None if refusal else request.match_info.route.resource].wait()
        response = _text(refusal, 403) if refusal else await handler(request)
        response.headers.update(_HEADERS)
        return response

    def _why_not(self, request: web.Request) -> str:
        if self._tls:
            subject = (request.get_extra_info("peercert") or {}).get("subject", ())
            role, _, name = dict(part[0] for part in subject).get("commonName", "").partition(":")
            known = role == "host" and name in self._leadership.fabric.host_nics
            if not known and role not in ("viewer", "operator"):
                return "this takes the certificate of a viewer, an operator or one of the hosts"
        elif ip_address(self._address.host).is_loopback and not _is_local(request):
            # Or any site could point a name of its own at 127.0.0.1, and read the page.
            return "on loopback, ask for localhost or for an IP address, and not for another name"
        return ""

    async def _prepare_view(self) -> Callable[[], _View]:
        taken = await snapshot.take(self._state, self._diagnosis, self._journal)
        if taken.lead and (not self._verdicts_turn or self._verdicts_turn.done()):
            turn = partial(self._verdicts.take_turn, taken.lead.findings)
            self._verdicts_turn = asyncio.create_task(self._explaining.do(turn))
            await asyncio.wait([self._verdicts_turn], timeout=_VERDICT_WAIT_SECONDS)

        def render() -> _View:
            overview = Overview(taken, taken.lead, self._verdicts) if taken.lead else None
            return _View(overview, Body.of(_HTML, render_page(taken, overview)), {})

        return render

    async def _prepare_scrape(self) -> Callable[[], Body]:
        taken = await snapshot.take(self._state, self._diagnosis, self._journal)
        return lambda: Body.of(_METRICS, self.metrics.render(taken))

    async def _page(self, request: web.Request) -> web.Response:
        return (await self._view.get()).body.response(request)

    async def _part(
        self, render: Callable[[Overview, str], str], throttle: Throttle, request: web.Request
    ) -> web.Response:
        name = request.query.get("name", "")
        if len(name) > 2 * MAX_NAME + 1:  # that of a port is a node's, a colon, and its own
            return _text("no name is so long", 400)
        view, key = await self._view.get(), (request.path, name)
        if not (overview := view.overview):
            return _text("This controller does not lead, and knows nothing of flows or links.")

        def make() -> Body:
            body = view.parts.get(key) or Body.of(_HTML, render(overview, name))
            if len(view.parts) < _MOST_PARTS:
                view.parts[key] = body
            return body

        return (view.parts.get(key) or await throttle.do(make)).response(request)

    async def _file(self, request: web.Request) -> web.Response:
        return self._files[request.path].response(request)

    async def _metrics(self, request: web.Request) -> web.Response:
        return (await self._scrape.get()).response(request)

    async def _alive(self, request: web.Request) -> web.Response:
        return _text("alive")

    async def _ready(self, request: web.Request) -> web.Response:
        if self._leadership.controller:
            return _text("leading")
        return _text("standing by" if self._leadership.loaded.is_set() else "loading", 503)


def _text(line: str, status: int = 200) -> web.Response:
    return web.Response(text=f"{line}\n", status=status)


def _is_local(request: web.Request) -> bool:
    try:
        host = request.url.host or ""
        return host in ("localhost", socket.gethostname().lower()) or bool(ip_address(host))
    except ValueError:
        return False
