import asyncio
import socket
from contextlib import ExitStack

import pytest
import uvloop

from pagetide.http.listener import Listener

pytestmark = pytest.mark.unit


def test_connection_burst_is_accepted_in_few_loop_iterations():
    async def count_iterations(listener, stack):
        loop, accepted, num_iterations = asyncio.get_running_loop(), [], 0

        class ClosingProtocol(asyncio.Protocol):
            def connection_made(self, transport):
                accepted.append(transport.close())

        listener.listen()
        for server_socket in listener.duplicate_sockets():
            stack.callback((await loop.create_server(ClosingProtocol, sock=server_socket)).close)
        for _ in range(64):
            stack.enter_context(socket.create_connection(listener.socket.getsockname()))
        while len(accepted) < 64:
            await asyncio.sleep(0)
            num_iterations += 1
        return num_iterations

    async def main():
        with Listener("127.0.0.1", 0) as listener, ExitStack() as stack:
            return await count_iterations(listener, stack)

    assert uvloop.run(main()) < 10
