"""A proxy on loopback to the tests' PostgreSQL, which can fall silent as a hung pooler does."""

import select
import socket
import socketserver
import threading

import httpx


class Proxy(socketserver.ThreadingTCPServer):
    """`url` leads to the database through it. While `is_silent`, new connections get no answer."""

    daemon_threads = True
    request_queue_size = 64

    def __init__(self, database):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.target = httpx.URL(database)
        self.url = str(self.target.copy_with(host="127.0.0.1", port=self.server_address[1]))
        self.relays, self.is_silent, self.is_closed = [], False, False
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def hang(self):
        """Keep the connections that are open now, but never pass on their bytes again."""
        for relay in self.relays:
            relay.is_hung = True

    def server_close(self):
        self.is_closed = True
        self.shutdown()
        super().server_close()


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        proxy, self.is_hung = self.server, self.server.is_silent
        proxy.relays.append(self)
        with socket.create_connection((proxy.target.host, proxy.target.port or 5432)) as database:
            peers = {self.request: database, database: self.request}
            for each in peers:
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            while not proxy.is_closed:
                for source in select.select([] if self.is_hung else peers, [], [], 0.05)[0]:
                    if self.is_hung:
                        break
                    try:
                        peers[source].sendall(data := source.recv(65536))
                    except OSError:
                        return
                    if not data:
                        return
