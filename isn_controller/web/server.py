"""The HTTP routes, and who may use them. Nothing here changes the controller."""

import gzip
import logging
import socket
import ssl
from collections import defaultdict
from collections.abc import Awaitable, Callable
from importlib.resources import files
from ipaddress import ip_address
from typing import NamedTuple

from aiohttp import web
from aiohttp.http import HttpProcessingError

from isn_common.tls import Credentials
from isn_controller.addresses import Address
from isn_controller.logs import Journal
from isn_controller.state.assembly import DaemonState
from isn_controller.web import snapshot
from isn_controller.web.metrics import Metrics
from isn_controller.web.page import Page
from isn_controller.web.throttling import Shared, Throttle, Turns

log = logging.getLogger(__name__)

#: For each route. Further requests wait their turn.
REQUESTS_PER_SECOND = 50
_OPEN_ROUTES = ("/healthz", "/readyz")
_HTML, _METRICS = "text/html; charset=utf-8", "text/plain; version=0.0.4; charset=utf-8"
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; connect-src 'self'; "
    "style-src 'unsafe-inline'; img-src data:; base-uri 'none'; form-action 'none'",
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
    page: Page
    body: Body
    #: The parts for those of its jobs that somebody has chosen.
    jobs: dict[str, Body]


def _is_our_fault(record: logging.LogRecord) -> bool:
    """A malformed request has had its answer, and need not fill the log."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))


class WebServer:
    def __init__(
        self, state: DaemonState, listener: socket.socket, tls: Credentials | None
    ) -> None:
        self._state = state
        self._leadership = state.leadership
        self._listener = listener
        self._tls = tls
        self._address = Address(*listener.getsockname()[:2])
        self.metrics, self._journal = Metrics(), Journal()
        self._view, self._scrape = Shared(self._prepare_view), Shared(self._prepare_scrape)
        self._job_throttle = Throttle()
        self._turns: dict[object, Turns] = defaultdict(lambda: Turns(REQUESTS_PER_SECOND))
        script = files("isn_controller.web").joinpath("live.js").read_bytes()
        self._script = Body.of("text/javascript; charset=utf-8", script)

    async def start(self) -> None:
        logging.getLogger("aiohttp.server").addFilter(_is_our_fault)
        app = web.Application(middlewares=[self._admit])
        app.router.add_get("/", self._page)
        app.router.add_get("/job", self._job)
        app.router.add_get("/live.js", self._live_js)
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
        taken = await snapshot.take(self._state, self._journal)
        return lambda: _View(page := Page(taken), Body.of(_HTML, page.html), {})

    async def _prepare_scrape(self) -> Callable[[], Body]:
        taken = await snapshot.take(self._state, self._journal)
        return lambda: Body.of(_METRICS, self.metrics.render(taken))

    async def _page(self, request: web.Request) -> web.Response:
        return (await self._view.get()).body.response(request)

    async def _job(self, request: web.Request) -> web.Response:
        view, name = await self._view.get(), request.query.get("name", "")

        def render() -> Body:
            body = view.jobs.get(name) or Body.of(_HTML, view.page.job(name))
            if name in view.page.jobs:
                view.jobs[name] = body
            return body

        return (view.jobs.get(name) or await self._job_throttle.do(render)).response(request)

    async def _live_js(self, request: web.Request) -> web.Response:
        return self._script.response(request)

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
