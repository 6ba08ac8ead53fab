"""One rank of a real prefill or decode engine, which acts on its group's agreement over gloo.

    python rank_process.py NAME RANK WORLD_SIZE STAGES FOLDER LEADER [SOURCE]

Room 0 succeeds, room 1 is aborted by the last decode rank, and the rest make each rank's report longer than usual.
"""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from kvratchet.runtime import Node, Shard

LAYERS, BLOCKS, HEADS, ROOMS = 4, 80, 4, 40

name, rank, world_size, stages, folder, leader, *source = sys.argv[1:]
rank, world_size, stages, folder = int(rank), int(world_size), int(stages), Path(folder)
dist.init_process_group("gloo", init_method=f"file://{folder}/{name}.store", rank=rank, world_size=world_size)

stage, tensor_rank = divmod(rank, world_size // stages)
whole = torch.randn(LAYERS, BLOCKS, 16, HEADS, 8, generator=torch.Generator().manual_seed(1)).to(torch.bfloat16)
mine = whole.chunk(stages)[stage].chunk(world_size // stages, 3)[tensor_rank].contiguous()
memory = torch.zeros_like(mine) if source else mine
shard = Shard(heads=HEADS, axis=2, layers=LAYERS, first_layer=stage * len(mine))

listen = "tcp://127.0.0.1:0" if rank else leader
with Node(
    name, listen=listen, rank=rank, world_size=world_size, stages=stages, leader=leader, log=folder / "all.db"
) as node:
    kv = node.register("kv", list(memory), shard=shard)
    for id in sorted(range(ROOMS), reverse=rank == 1):
        if source:
            room = node.receiver(id, kv, [BLOCKS - 1 - id, id], source=source[0])
            if id == 1 and rank == world_size - 1:
                room.abort("the client left")
        else:
            room = node.sender(id, kv)
            for layer in range(kv.layers):
                last = layer == kv.layers - 1 and id != 1
                room.send([id, id + 1], layers=layer, last=last, metadata=b"token" if stage == stages - 1 else None)

    history, outcomes, step = [], {}, 0
    while len(outcomes) < ROOMS:
        step += 1
        node.sleep(0.005)
        for agreed in node.agree(dist.group.WORLD):
            history.append((step, agreed.id, agreed.status.name, agreed.releasable))
            if agreed.releasable:
                failure = agreed.failure
                outcomes[agreed.id] = f"{failure.code}: {failure.message}" if failure else agreed.status.name
                if source and not agreed.failure:
                    assert torch.equal(
                        memory[:, [BLOCKS - 1 - agreed.id, agreed.id]], mine[:, [agreed.id, agreed.id + 1]]
                    )
                    assert agreed.room.metadata == b"token"
                agreed.room.close()
print(json.dumps({"history": history, "outcomes": [outcomes[id] for id in range(ROOMS)]}))
dist.destroy_process_group()
