"""The command's arguments, and its server."""

import argparse
import asyncio
import socket

import uvicorn
from fastapi import FastAPI

from .._chats.service import Service
from .routes import make_app

_SECONDS_FOR_READERS = 3  # At a shutdown, once the last turn has ended.


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Serve saved chats over HTTP.")
    what = parser.add_mutually_exclusive_group()
    what.add_argument("--build", metavar="MODULE:FUNCTION", help="what makes your agent or team")
    what.add_argument("--offline", action="store_true", help="use the stand-in model")
    parser.add_argument("--host", default="127.0.0.1", help="in a container, pass 0.0.0.0")
    parser.add_argument("--port", type=int, default=8000)
    return parser.parse_args()


async def serve(service: Service, host: str, port: int) -> None:
    if (await service.engine()).url.database == ":memory:":
        raise ValueError("DATABASE_URL must name a file: sessions in memory would be lost")
    await service.check_at_the_start()  # uvicorn would report it with a traceback.
    # No access log: every path holds a session's id.
    await _Server(uvicorn.Config(make_app(service), host, port, access_log=False)).serve()
    await asyncio.sleep(0)  # uvicorn passes Ctrl-C on. It must land here, not in the cleanup.


class _Server(uvicorn.Server):
    """uvicorn's own shutdown waits forever for a client that has stopped reading."""

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        assert isinstance(self.config.app, FastAPI)
        stopping, idle_seconds = asyncio.create_task(super().shutdown(sockets)), 0
        while not stopping.done():
            await asyncio.wait([stopping], timeout=1)
            idle_seconds = 0 if self.config.app.state.turns.running else idle_seconds + 1
            if idle_seconds >= _SECONDS_FOR_READERS:
                for connection in list(self.server_state.connections):
                    connection.transport.abort()
        await stopping
