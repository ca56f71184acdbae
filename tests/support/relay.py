"""A TCP relay on loopback that can go silent."""

import socket
import threading
from contextlib import suppress


class Relay:
    def __init__(self, port):
        self.silent, self._open = False, set()
        self._target, self._listener = port, socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def reset(self):
        for end in list(self._open):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                try:
                    far = socket.create_connection(("127.0.0.1", self._target))
                except OSError:
                    near.close()
                    continue
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink):
        # A connection that has lost bytes stays silent, as one does whose route is gone.
        broken = False
        self._open.add(source)
        source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(OSError):
            while data := source.recv(65536):
                if not (broken := broken or self.silent):
                    sink.sendall(data)
        self._open.discard(source)
        with suppress(OSError), source:
            sink.shutdown(socket.SHUT_RDWR)
