"""Builds addresses of the form `tcp://host:port`."""


def tcp_address(host: str, port: int) -> str:
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"


def with_port_offset(address: str, offset: int) -> str:
    """Return the address with `offset` added to its port. Port 0, which means any free port, stays."""
    host, _, port = address.rpartition(":")
    return f"{host}:{int(port) + offset}" if port.isdecimal() and int(port) else address
