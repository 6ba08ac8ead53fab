"""The gateway's calls to an engine, over a real socket that answers with given bytes."""

import asyncio

import pytest
import uvloop

from kvratchet.gateway.engine_client import CallError, EngineClient
from kvratchet.gateway.options import Address

OK = b"HTTP/1.1 200 OK\r\n"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n"


def answers_to(*answers, pause_s=0):
    """Return what each call reads, and the number of connections. A final `|` closes the connection."""
    unsent, connections = list(answers), []

    async def serve(reader, writer):
        connections.append(writer)
        while await reader.read(4096):
            writer.write((answer := unsent.pop(0)).removesuffix(b"|"))
            if answer.endswith(b"|"):
                break
        writer.close()

    async def call(client, address):
        try:
            async with client.call(address, "/", None, {}) as call:
                await asyncio.sleep(pause_s)
                return await call.read()
        except CallError as error:
            return str(error)

    async def main():
        async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
            client, address = EngineClient(None), Address(*server.sockets[0].getsockname())
            results = [await asyncio.wait_for(call(client, address), 30) for _ in answers]
            client.close(address)
            return results

    return uvloop.run(main()), len(connections)


def test_a_connection_is_reused_until_the_engine_ends_it():
    sized, last = OK + b"Content-Length: 2\r\n\r\nab", OK + b"Connection: close\r\n\r\nuntil the end|"
    assert answers_to(sized, CHUNKED + b"1\r\nc\r\n0\r\n\r\n", last, sized) == (
        [b"ab", b"c", b"until the end", b"ab"],
        2,
    )


def test_a_large_answer_arrives_although_its_reader_was_slow():
    large = OK + b"Content-Length: 5000000\r\n\r\n" + bytes(5_000_000)
    assert answers_to(large, large, pause_s=0.1) == ([bytes(5_000_000)] * 2, 1)


@pytest.mark.parametrize(
    ("answer", "error"),
    [
        (b"|", "it closed the connection"),
        (OK + b"Content-Length: 3\r\n\r\nab|", "it closed the connection"),
        (CHUNKED + b"1\r\nc\r\n|", "it closed the connection"),
        (CHUNKED + b"nonsense\r\n", "its answer is not HTTP"),
        (OK + b"A: b\r\n" * 100_000, "its headers are too long"),
    ],
    ids=range(5),
)
def test_a_broken_answer_is_an_error_and_its_connection_is_not_reused(answer, error):
    assert answers_to(answer, OK + b"Content-Length: 1\r\n\r\na") == ([error, b"a"], 2)
