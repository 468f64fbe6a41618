"""A real etcd on loopback."""

import json
import subprocess
from contextlib import ExitStack, closing

from aetcd import rpc

from isn_common.tls import Credentials
from isn_controller.state.cluster import AccessError, Cluster
from isn_controller.state.interface import StoreError
from tests.support.processes import eventually, free_port, started


class Etcd(ExitStack):
    """It is started from a file, and so has no JSON gateway. `settings` go into that file."""

    def __init__(self, folder, tls=None, wait=True, **settings):
        super().__init__()
        self.address = f"127.0.0.1:{free_port()}"
        self.url = f"etcd://{self.address}"
        peer = settings.pop("peer", None) or f"http://127.0.0.1:{free_port()}"
        clients = f"{'https' if tls else 'http'}://{self.address}"
        config = {
            "name": "default",
            "data-dir": f"{folder}/etcd",
            "initial-cluster": f"default={peer}",
            "listen-peer-urls": peer,
            "initial-advertise-peer-urls": peer,
            "listen-client-urls": clients,
            "advertise-client-urls": clients,
            "enable-grpc-gateway": False,
        }
        config |= {name.replace("_", "-"): value for name, value in settings.items()}
        if tls:
            config["client-transport-security"] = {
                "cert-file": f"{tls}/cert.pem",
                "key-file": f"{tls}/key.pem",
                "trusted-ca-file": f"{tls}/ca.pem",
                "client-cert-auth": True,
            }
        self._file = folder / "etcd.json"
        self._file.write_text(json.dumps(config))
        self.tls = None
        self.start(wait and not tls)

    def start(self, wait=True):
        command = ["/usr/bin/env", "etcd", "--config-file", self._file]
        self.process = self.enter_context(started(*command, stderr=subprocess.DEVNULL))
        if wait:
            eventually(self.answers)

    def use_certificate(self, folder):
        self.tls = Credentials.read(folder)
        eventually(self.answers)

    def call(self, method, request):
        with closing(Cluster(self.url, self.tls)) as cluster:
            return cluster.call(method, request, 10)

    def answers(self):
        try:
            self.call("Range", rpc.RangeRequest(key=b"/"))
        except StoreError as error:
            return isinstance(error, AccessError)
        return True

    def require_login(self, user, password):
        """Turn authentication on, with a user who may use only the keys under /isn/."""
        keys = rpc.Permission(permType="READWRITE", key=b"/isn/", range_end=b"/isn0")
        for name, secret in (("root", "root's password"), (user, password)):
            self.call("UserAdd", rpc.AuthUserAddRequest(name=name, password=secret))
            self.call("RoleAdd", rpc.AuthRoleAddRequest(name=name))
            self.call("UserGrantRole", rpc.AuthUserGrantRoleRequest(user=name, role=name))
        self.call("RoleGrantPermission", rpc.AuthRoleGrantPermissionRequest(name=user, perm=keys))
        self.call("AuthEnable", rpc.AuthEnableRequest())
