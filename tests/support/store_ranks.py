"""Ranks that serve torch stores in several ways."""

from group_ranks import with_gloo

_stores = []


def with_stores(rank, world_size):
    commands = with_gloo(rank, world_size)
    from torch.distributed import TCPStore

    first = TCPStore("127.0.0.1", 0, 1, True, multi_tenant=True)
    again = TCPStore(host_name="127.0.0.1", port=first.port, is_master=True, multi_tenant=True)
    older = TCPStore("localhost", 0, is_master=True, use_libuv=False)
    first.set("key", "value")
    older.set("key", "value")
    assert again.get("key") == TCPStore("localhost", older.port).get("key") == b"value"
    _stores.extend([first, again, older])
    return commands
