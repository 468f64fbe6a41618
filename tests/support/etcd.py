"""A real etcd on loopback."""

import subprocess
from contextlib import ExitStack

from isn_agent.tls import Credentials
from isn_controller.store.gateway import Gateway
from isn_controller.store.interface import StoreError
from tests.support.processes import eventually, free_port, started


class Etcd(ExitStack):
    def __init__(self, folder, tls=None):
        super().__init__()
        self.address, peer = f"127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}"
        self.url, clients = f"etcd://{self.address}", f"http{'s' * bool(tls)}://{self.address}"
        self._options = [f"--data-dir={folder}/etcd", f"--initial-cluster=default={peer}"]
        self._options += [f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"]
        self._options += [f"--listen-client-urls={clients}", f"--advertise-client-urls={clients}"]
        self._tls = tls and Credentials.read(tls).context(server=False)
        if tls:
            self._options += [f"--cert-file={tls}/cert.pem", f"--key-file={tls}/key.pem"]
            self._options += [f"--trusted-ca-file={tls}/ca.pem", "--client-cert-auth"]
        self.start()

    def start(self):
        command = started("/usr/bin/env", "etcd", *self._options, stderr=subprocess.DEVNULL)
        self.process = self.enter_context(command)
        eventually(self._answers)

    def _answers(self):
        try:
            return Gateway(self.url, self._tls).call("maintenance/status", 1).get("leader")
        except StoreError:
            return False
