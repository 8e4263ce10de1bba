"""Finds which ranks share a cache, so that the plan can give each node its own frames.

All ranks must use the very same answer, or samples would be repeated and lost. A collective call
would hang a script in which one rank peeks at a batch. So each rank publishes its cache to the
store of torch.distributed when its loader is made, and the first to see them all stores the answer.
If that takes too long, it stores that there is none. All ranks then go by the launcher's count of
nodes, as they do without a store.
"""

import json
import logging
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

import torch.distributed as dist

from ingest.delivery.progress_store import shared_key, shared_store
from ingest.delivery.rank import RankIdentity, launcher_nodes
from ingest.errors import LostWorkerError
from ingest.node_limits import stated_ranks_on_node
from ingest.plan.placement import Holding, Node
from ingest.plan.plan import Plan
from ingest.storage.cache.note import describe_cache, write_holding

logger = logging.getLogger("ingest")
# How long to wait for ranks that have not published. A training step would wait for them too. On
# one machine it matters less, since ranks seldom have different caches there.
_WAIT_S, _ONE_MACHINE_WAIT_S = 60.0, 10.0
_NO_ANSWER = "null"
_settled_alone: set[str] = set()  # The keys for which this process has gone on without a store.

Cache = tuple[str, Holding]  # A cache folder's identity, and what it holds.


def group_ranks(caches: Sequence[Cache]) -> dict[str, Node]:
    """Returns the nodes by their cache's identity, given each rank's cache."""
    nodes: dict[str, Node] = {}
    for rank, (identity, holds) in enumerate(caches):
        node = nodes.get(identity, Node((), holds))
        nodes[identity] = Node((*node.ranks, rank), node.holds)
    return nodes


class NodeAgreement:
    """One loader's part in agreeing on the nodes.

    torchrun keeps its store when it restarts the ranks, which may then be on other nodes. Its count
    of restarts differs from node to node, so it cannot be part of a key. The data state can, and
    only a restart from the same state gets an outdated answer, which costs cache hits.
    """

    def __init__(self, identity: RankIdentity, cache_dir: str | None) -> None:
        self._identity, self._cache_dir = identity, cache_dir
        self._state: Mapping[str, object] | None = None
        self._cache: Cache | None = None  # Read once, before this loader can have changed it.
        self._store: dist.Store | None = None
        self._answer: str | None = None
        self._own_ranks: tuple[int, ...] = ()  # Those of this rank's node, once they are known.

    def publish(self, state: Mapping[str, object] | None) -> None:
        """Tells the other ranks of this one's cache, for a run from `state`. It does not block."""
        self._state, self._answer = state, None
        self._store = shared_store(self._identity.world_size)
        if self._store and self._identity.has_rank:
            self._cache = self._cache or describe_cache(self._cache_dir)
            with suppress(dist.DistError):
                if self._key in _settled_alone:  # The others have to do as this rank has done.
                    self._store.compare_set(self._key, "", _NO_ANSWER)
                else:
                    self._store.set(f"{self._key}/{self._identity.rank}", json.dumps(self._cache))
                self._answer = self._look(self._store)

    def catch_up(self) -> None:
        """Publishes if there was no store before, since the process group may be made later."""
        if self._store is None:
            self.publish(self._state)

    def settle(self) -> list[Node] | None:
        """Returns the same nodes on all ranks, or None for one node. It may wait for other ranks.

        Raises:
            LostWorkerError: The store has gone, so the other ranks' answer cannot be known.
        """
        self.catch_up()
        if self._store is None:
            _settled_alone.add(self._key)
        elif self._answer is None:
            self._answer = self._wait(self._store)
        rank = self._identity.rank
        if answer := json.loads(self._answer or _NO_ANSWER):
            nodes = [Node(tuple(r), tuple(map(tuple, holds))) for r, holds in answer.values()]
            own = answer[self._cache[0]][0] if self._cache and self._cache[0] in answer else ()
            self._own_ranks = tuple(own) if rank in own else ()
            return nodes
        nodes = [Node(ranks) for ranks in launcher_nodes(os.environ, self._identity.world_size)]
        self._own_ranks = next((node.ranks for node in nodes if rank in node.ranks), ())
        return nodes or None

    def remember(self, plan: Plan) -> None:
        """Notes in the cache folder which shards this node has, if it has only some."""
        if plan.shards > 1 and 0 < len(self._own_ranks) < self._identity.world_size:
            write_holding(self._cache_dir, plan.holding(self._own_ranks))

    @property
    def _key(self) -> str:
        """It is the same for all loaders of a job, so that validation need not wait."""
        return f"ingest/nodes/{shared_key(self._identity.world_size, self._state)}"

    def _look(self, store: dist.Store) -> str | None:
        """Returns the stored answer, which it makes if all ranks have published, or else None."""
        key = self._key  # It hashes the whole data state.
        if store.check([key]):
            return store.get(key).decode()
        keys = [f"{key}/{rank}" for rank in range(self._identity.world_size)]
        if not store.check(keys):
            return None
        nodes = group_ranks([json.loads(record) for record in store.multi_get(keys)])
        answer = {identity: (node.ranks, node.holds) for identity, node in nodes.items()}
        return store.compare_set(key, "", json.dumps(answer)).decode()

    def _wait(self, store: dist.Store) -> str:
        """Returns the stored answer. If none comes in time, it stores that there is none."""
        is_one_machine = stated_ranks_on_node(os.environ) == self._identity.world_size
        started, limit_s = time.monotonic(), _ONE_MACHINE_WAIT_S if is_one_machine else _WAIT_S
        try:
            while (answer := self._look(store)) is None:
                if (waited_s := time.monotonic() - started) >= limit_s:
                    logger.warning(
                        "Warning: Some ranks have not made their loader, or loaded this data "
                        "state, in %g s. So the nodes may not get the frames that they have "
                        "cached. Do both on all ranks before any takes a batch.",
                        limit_s,
                    )
                    return store.compare_set(self._key, "", _NO_ANSWER).decode()
                time.sleep(min(0.01 + waited_s / 4, 1))
        except dist.DistError:
            raise LostWorkerError(
                "The store of torch.distributed has gone, so this rank cannot learn which samples "
                "are its own. If rank 0 has only finished early, call dist.barrier() at the end."
            ) from None
        return answer
