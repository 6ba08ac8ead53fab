"""etcd's JSON gateway, at whichever of several endpoints answers.

Keys and values are in Base64, 64-bit integers are strings, and a field that is zero is left out.
"""

import re
import socket
import ssl
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar
from urllib.parse import parse_qsl, unquote

import httpx
import msgspec

from ...events.errors import KvratchetError
from ...events.log.locations import without_password
from ..address import split_address

ANSWER_S = 2.0

_URL = re.compile(r"etcd(\+tls)?://(?:([^:/@]+):([^/@]*)@)?([^/?@]+)(?:/([\w./-]*))?(?:\?(.*))?")
_FORM = "etcd://HOST:PORT,HOST:PORT/PREFIX, or etcd+tls://...?ca=FILE&cert=FILE&key=FILE"
_TLS_FILES = ("ca", "cert", "key")
_ONLY_WITH_A_QUORUM = {"Grpc-Metadata-hasleader": "true"}

T = TypeVar("T")


class EtcdError(KvratchetError):
    pass


class _Token(msgspec.Struct):
    token: str


class EtcdClient:
    """One thread may call while another streams."""

    def __init__(self, url: str) -> None:
        self.name = without_password(url)
        if (parts := _URL.fullmatch(url)) is None:
            raise ValueError(f"discovery looks like {_FORM}, not {self.name!r}")
        tls, user, password, hosts, prefix, query = parts.groups("")
        self.prefix = f"{prefix.strip('/') or 'kvratchet'}/"
        self._endpoints = [_endpoint(host, bool(tls)) for host in hosts.split(",")]
        self._login = {"name": unquote(user), "password": unquote(password)} if user else None
        self._new_client = partial(httpx.Client, verify=_tls_of(query, bool(tls)), trust_env=False)
        self._client = self._new_client(timeout=ANSWER_S)
        self._turn = 0
        self._token: str | None = None
        self._streaming: socket.socket | None = None

    def call(self, path: str, body: dict[str, Any], answer: type[T]) -> T:
        with self._endpoint() as endpoint:
            return self._post(endpoint + path, body, answer, self._headers(endpoint))

    def stream(self, path: str, body: dict[str, Any], line: type[T]) -> Iterator[T]:
        """Until it breaks, or a call fails at its endpoint: a stream that is merely silent shows nothing."""
        with (
            self._endpoint() as endpoint,
            self._new_client(timeout=httpx.Timeout(ANSWER_S, read=None)) as client,
            client.stream(
                "POST", endpoint + path, content=msgspec.json.encode(body), headers=self._headers(endpoint),
                extensions={"trace": partial(self._note_socket, self._turn)},
            ) as response,
        ):  # fmt: skip
            _check(response)
            for text in response.iter_lines():
                yield msgspec.json.decode(text, type=line, strict=False)

    def move_on(self) -> None:
        """To the next endpoint, ending the stream at this one."""
        self._turn, self._token = self._turn + 1, None
        self._break_stream()

    def close(self) -> None:
        self._client.close()

    def _break_stream(self) -> None:
        if (streaming := self._streaming) is not None:
            with suppress(OSError):
                socket.socket.shutdown(streaming, socket.SHUT_RDWR)  # not TLS's own, which is not for two threads

    def _note_socket(self, turn: int, event: str, info: dict[str, Any]) -> None:
        if event in ("connection.connect_tcp.complete", "connection.start_tls.complete"):
            self._streaming = info["return_value"].get_extra_info("socket")
            if turn != self._turn:
                self._break_stream()

    def _headers(self, endpoint: str) -> dict[str, str]:
        token = self._token
        if self._login is not None and token is None:
            token = self._token = self._post(f"{endpoint}/v3/auth/authenticate", self._login, _Token, {}).token
        return _ONLY_WITH_A_QUORUM | ({"Authorization": token} if token else {})

    def _post(self, url: str, body: dict[str, Any], answer: type[T], headers: dict[str, str]) -> T:
        response = self._client.post(url, content=msgspec.json.encode(body), headers=headers)
        _check(response)
        return msgspec.json.decode(response.content, type=answer, strict=False)

    @contextmanager
    def _endpoint(self) -> Generator[str]:
        turn = self._turn
        endpoint = self._endpoints[turn % len(self._endpoints)]
        try:
            yield endpoint
        except (httpx.HTTPError, msgspec.DecodeError, EtcdError) as error:
            if turn == self._turn:
                self.move_on()
            raise EtcdError(f"{endpoint}: {str(error) or type(error).__name__}") from None


def _check(response: httpx.Response) -> None:
    if not response.is_success:
        raise EtcdError(f"{response.status_code} {response.read().decode(errors='replace').strip():.300}")


def _endpoint(host: str, has_tls: bool) -> str:
    try:
        split_address(f"tcp://{host}")
    except ValueError:
        raise ValueError(f"discovery: each endpoint is HOST:PORT, such as 10.0.0.1:2379, not {host!r}") from None
    return f"{'https' if has_tls else 'http'}://{host}"


def _tls_of(query: str, has_tls: bool) -> ssl.SSLContext:
    files = dict(parse_qsl(query, keep_blank_values=True))
    if unknown := files.keys() - (_TLS_FILES if has_tls else ()):
        raise ValueError(f"discovery takes no option {min(unknown)!r}; only etcd+tls:// has ca=, cert= and key=")
    if "key" in files and "cert" not in files:
        raise ValueError("discovery: key= goes with cert=")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        if "ca" in files:
            context.load_verify_locations(files["ca"])
        elif has_tls:
            context.load_default_certs()
        if "cert" in files:
            context.load_cert_chain(files["cert"], files.get("key"), password="")
    except OSError as error:
        raise ValueError(f"discovery: cannot load {', '.join(files.values())}: {error}") from None
    return context
