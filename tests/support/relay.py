"""A TCP relay on loopback that can go silent."""

import socket
import threading
from contextlib import suppress


class Relay:
    def __init__(self, port):
        self.silent = False
        self._target, self._listener = port, socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                far = socket.create_connection(("127.0.0.1", self._target))
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink):
        # A connection that has lost bytes stays silent, as one does whose route is gone.
        broken = False
        with suppress(OSError), source:
            while data := source.recv(65536):
                if not (broken := broken or self.silent):
                    sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)
