"""Accepting switches: a thread for each, with limits on those that have not said who they are."""

import logging
import socket
import ssl
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from os_ken.base.app_manager import AppManager, OSKenApp
from os_ken.controller.ofp_handler import OFPHandler

from isn_controller.southbound.openflow.app import Event, IsnApp
from isn_controller.southbound.openflow.connection import Connection
from isn_controller.southbound.openflow.tls import TlsSocket

log = logging.getLogger(__name__)

MAX_CONNECTIONS, GREETING_SECONDS = 4096, 10.0


class Listener:
    """One per process, since os-ken's applications are."""

    def __init__(
        self,
        sock: socket.socket,
        tls: ssl.SSLContext | None,
        post: Callable[[Connection, Event], None],
    ) -> None:
        self._sock, self._tls, self._post = sock, tls, post
        self._room = threading.Semaphore(MAX_CONNECTIONS)
        # os-ken's threads inherit this one's daemon flag, and so do not hold up an exit.
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self) -> None:
        apps = AppManager.get_instance()
        # OFPHandler's own `start` would open a second listening port.
        OSKenApp.start(apps.instantiate(OFPHandler))
        apps.instantiate(IsnApp, self._post).start()
        while self._room.acquire():
            try:
                threading.Thread(target=self._serve, args=self._sock.accept()).start()
            except (OSError, RuntimeError) as error:
                log.warning("could not accept a switch: %s", error)
                self._room.release()
                time.sleep(0.1)

    def _serve(self, sock: socket.socket, address: tuple[str, int]) -> None:
        connection = None

        def end_if_mute() -> None:
            if not (connection and connection.greeted.is_set()):
                with suppress(OSError):
                    sock.shutdown(socket.SHUT_RDWR)

        timer = threading.Timer(GREETING_SECONDS, end_if_mute)
        try:
            timer.start()
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            secured = TlsSocket(sock, self._tls) if self._tls else None
            connection = Connection(
                secured or sock, address, secured.common_name if secured else None
            )
            connection.serve()
        except OSError as error:
            log.warning("refused a switch at %s: %s", address[0], error)
        finally:
            timer.cancel()
            sock.close()
            self._room.release()
