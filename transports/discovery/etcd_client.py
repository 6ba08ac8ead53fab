"""A client for etcd's JSON gateway, which fails over between several endpoints.

In that API, keys and values are in Base64, 64-bit integers are strings, and a field that is zero is left out.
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

TIMEOUT_S = 2.0

_URL = re.compile(r"etcd(\+tls)?://(?:([^:/@]+):([^/@]*)@)?([^/?@]+)(?:/([\w./-]*))?(?:\?(.*))?")
_URL_FORMAT = "etcd://HOST:PORT,HOST:PORT/PREFIX, or etcd+tls://...?ca=FILE&cert=FILE&key=FILE"
_TLS_FILES = ("ca", "cert", "key")
_REQUIRE_LEADER = {"Grpc-Metadata-hasleader": "true"}
"""The header that makes an etcd member refuse requests while it has no quorum."""

T = TypeVar("T")


class EtcdError(KvratchetError):
    """A request to etcd failed."""


class _Token(msgspec.Struct):
    token: str


class EtcdClient:
    """Sends requests to one endpoint until one fails, and then to the next.

    One thread may call while another streams.
    """

    def __init__(self, url: str) -> None:
        self.name = without_password(url)
        if (parts := _URL.fullmatch(url)) is None:
            raise ValueError(f"discovery looks like {_URL_FORMAT}, not {self.name!r}")
        tls, user, password, hosts, prefix, query = parts.groups("")
        self.prefix = f"{prefix.strip('/') or 'kvratchet'}/"
        self._endpoints = [_endpoint_url(host, bool(tls)) for host in hosts.split(",")]
        self._login = {"name": unquote(user), "password": unquote(password)} if user else None
        self._new_client = partial(httpx.Client, verify=_tls_context(query, bool(tls)), trust_env=False)
        self._client = self._new_client(timeout=TIMEOUT_S)
        self._endpoint_index = 0
        self._token: str | None = None
        self._stream_socket: socket.socket | None = None

    def call(self, path: str, body: dict[str, Any], response_type: type[T]) -> T:
        """Post a request and return the decoded response, or raise `EtcdError`."""
        with self._current_endpoint() as endpoint:
            return self._post(endpoint + path, body, response_type, self._headers(endpoint))

    def stream(self, path: str, body: dict[str, Any], line_type: type[T]) -> Iterator[T]:
        """Post a request and yield each decoded line of the response.

        The stream has no read timeout, since silence is normal. It ends when it breaks, or on `switch_endpoint`.
        """
        with (
            self._current_endpoint() as endpoint,
            self._new_client(timeout=httpx.Timeout(TIMEOUT_S, read=None)) as client,
            client.stream(
                "POST", endpoint + path, content=msgspec.json.encode(body), headers=self._headers(endpoint),
                extensions={"trace": partial(self._note_socket, self._endpoint_index)},
            ) as response,
        ):  # fmt: skip
            _check_status(response)
            for text in response.iter_lines():
                yield msgspec.json.decode(text, type=line_type, strict=False)

    def switch_endpoint(self) -> None:
        """Use the next endpoint from now on, and end the stream at the current one."""
        self._endpoint_index, self._token = self._endpoint_index + 1, None
        self._break_stream()

    def close(self) -> None:
        self._client.close()

    def _break_stream(self) -> None:
        if (stream_socket := self._stream_socket) is not None:
            with suppress(OSError):
                # Bypass `SSLSocket.shutdown`, which is not safe while another thread reads.
                socket.socket.shutdown(stream_socket, socket.SHUT_RDWR)

    def _note_socket(self, index: int, event: str, info: dict[str, Any]) -> None:
        """Record the stream's socket from an httpx trace event, so that another thread can shut it down."""
        if event in ("connection.connect_tcp.complete", "connection.start_tls.complete"):
            self._stream_socket = info["return_value"].get_extra_info("socket")
            if index != self._endpoint_index:
                self._break_stream()

    def _headers(self, endpoint: str) -> dict[str, str]:
        """Return the headers for a request, logging in first if a token is needed."""
        token = self._token
        if self._login is not None and token is None:
            token = self._token = self._post(f"{endpoint}/v3/auth/authenticate", self._login, _Token, {}).token
        return _REQUIRE_LEADER | ({"Authorization": token} if token else {})

    def _post(self, url: str, body: dict[str, Any], response_type: type[T], headers: dict[str, str]) -> T:
        response = self._client.post(url, content=msgspec.json.encode(body), headers=headers)
        _check_status(response)
        return msgspec.json.decode(response.content, type=response_type, strict=False)

    @contextmanager
    def _current_endpoint(self) -> Generator[str]:
        """Yield the current endpoint's URL. If the request fails, switch endpoints and raise `EtcdError`."""
        index = self._endpoint_index
        endpoint = self._endpoints[index % len(self._endpoints)]
        try:
            yield endpoint
        except (httpx.HTTPError, msgspec.DecodeError, EtcdError) as error:
            if index == self._endpoint_index:
                self.switch_endpoint()
            raise EtcdError(f"{endpoint}: {str(error) or type(error).__name__}") from None


def _check_status(response: httpx.Response) -> None:
    if not response.is_success:
        raise EtcdError(f"{response.status_code} {response.read().decode(errors='replace').strip():.300}")


def _endpoint_url(host: str, has_tls: bool) -> str:
    try:
        split_address(f"tcp://{host}")
    except ValueError:
        raise ValueError(f"discovery: each endpoint is HOST:PORT, such as 10.0.0.1:2379, not {host!r}") from None
    return f"{'https' if has_tls else 'http'}://{host}"


def _tls_context(query: str, has_tls: bool) -> ssl.SSLContext:
    """Build the TLS context from the URL's `ca`, `cert` and `key` options. Raise `ValueError` for a bad option."""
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
