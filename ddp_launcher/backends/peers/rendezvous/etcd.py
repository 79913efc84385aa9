"""A rendezvous backend in etcd, through its v2 API as with both of torch's etcd backends."""

import contextlib
import logging
import threading

from ddp_launcher.backends.peers.plan import Plan
from ddp_launcher.backends.peers.rendezvous.base import Rendezvous
from ddp_launcher.errors import LauncherError
from ddp_launcher.system.threads import start_thread

_TTL_S = 10  # so that a killed leader's address goes away
_CLAIMED = "claimed"


class EtcdRendezvous(Rendezvous):
    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        try:
            import etcd
        except ImportError:
            raise LauncherError("An etcd rdzv_backend needs its client: pip install python-etcd") from None
        # The client logs an error for each try, and we report the last one ourselves.
        logging.getLogger("etcd.client").setLevel(logging.CRITICAL)
        conf = plan.conf
        cert, key = conf.get("ssl_cert", conf.get("cert")), conf.get("ssl_cert_key", conf.get("key"))
        self._etcd = etcd
        self._client = etcd.Client(
            host=plan.host,
            port=plan.ports[0],
            protocol=conf.get("protocol", "http"),
            cert=(cert, key) if key else cert,
            ca_cert=conf.get("ca_cert", conf.get("cacert")),
            read_timeout=5,
        )
        self._key = f"{conf.get('etcd_prefix', '/torchelastic').rstrip('/')}/{self.name}"
        self._closed = threading.Event()
        self._refresher: threading.Thread | None = None

    def claim(self) -> bool:
        if self.plan.rank not in (0, None):
            return False
        try:
            self._client.write(self._key, _CLAIMED, ttl=_TTL_S, prevExist=False)
        except self._etcd.EtcdException:
            return False
        self._refresher = start_thread(self._refresh)
        return True

    def _refresh(self) -> None:
        while not self._closed.wait(_TTL_S / 4):
            with contextlib.suppress(self._etcd.EtcdException):
                self._client.refresh(self._key, _TTL_S)
        with contextlib.suppress(self._etcd.EtcdException):
            self._client.delete(self._key)

    def post(self, address: str) -> None:
        self._client.write(self._key, address, ttl=_TTL_S)

    def look(self) -> str | None:
        try:
            address = self._client.read(self._key).value
        except self._etcd.EtcdKeyNotFound:
            return None
        except self._etcd.EtcdException as error:
            self.obstacle = f"etcd did not answer ({error}); it needs --enable-v2"
            return None
        return None if address == _CLAIMED else str(address)

    def gathered(self) -> None:
        """The etcd key stays until the sweep ends. Otherwise a late node would lead a second sweep."""

    def close(self) -> None:
        self._closed.set()
        if self._refresher:
            self._refresher.join()

    def __str__(self) -> str:
        return f"etcd at {super().__str__()}"
