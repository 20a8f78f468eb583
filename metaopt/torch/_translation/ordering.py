"""Orders a graph's work so that few temporaries are alive at once.

One parameter's work is finished, and its results are written, before the next one's starts. Where
a rule combines all parameters, as a global norm does, each is visited once before and once after.
"""

import collections
import itertools
from collections.abc import Mapping, Sequence

from metaopt.torch._translation import graph
from metaopt.torch._translation.graph import Node

LARGE = 1 << 12
"""The number of entries from which a value's memory matters more than its operation's launch."""


def recompute(writes: Sequence[Node]) -> list[Node]:
    """Repeats elementwise work on the inputs in each stage, and keeps no copy of the model."""
    nodes = graph.ordered(writes)
    origins = graph.origins(nodes)
    cheap: set[Node] = set()
    for node in nodes:
        large = [x for x in node.inputs if x.size >= LARGE]
        is_simple = node.is_elementwise or node.op in graph.VIEWS
        is_from_inputs = all(x in cheap or x.op in graph.BUFFERS for x in large)
        if node.size >= LARGE and is_simple and is_from_inputs:
            cheap.add(node)
    versions: dict[int, dict[Node, Node]] = collections.defaultdict(dict)
    new: dict[Node, Node] = {}
    for node in nodes:
        if node in cheap:
            continue
        own = versions[origins[node].stage]

        def cheap_inputs(reader: Node) -> list[Node]:
            return [x for x in reader.inputs if x in cheap]

        for needed in graph.ordered(cheap_inputs(node), cheap_inputs, own):
            own[needed] = needed.but(inputs=[own.get(x) or new[x] for x in needed.inputs])
        new[node] = node.but(inputs=[own.get(x) or new[x] for x in node.inputs])
    return [new[node] for node in writes]


def order(writes: Sequence[Node], rounds: Mapping[int, int] | None) -> list[Node]:
    """Lists all operations. A write comes after everything that reads the old value.

    Args:
        writes: The graph.
        rounds: For several processes, the round of each parameter.
    """
    nodes = graph.ordered(writes)
    origins = graph.origins(nodes)
    readers = collections.defaultdict(list)
    depth: dict[Node, int] = {}
    ends = dict.fromkeys(writes)
    for node in nodes:
        depth[node] = 1 + max((depth[x] for x in node.inputs), default=0)
        for x in node.inputs[node.op == "write" :]:
            readers[graph.storage(x)].append(node)
            if (
                origins[x].tensor not in (None, origins[node].tensor)
                and graph.storage(x).op not in graph.BUFFERS
            ):
                ends[x] = None

    def needs(node: Node) -> list[Node]:
        first = sorted(node.inputs, key=lambda x: -depth[x])
        return first + readers[node.inputs[0]] if node.op == "write" else first

    def turn(end: Node) -> tuple[bool, int, int]:
        tensor, stage = origins[end].tensor, max(origins[x].stage for x in [end, *needs(end)])
        if tensor is None:
            return True, 0, 0
        return False, stage, tensor if rounds is None else rounds[tensor]

    done: dict[Node, None] = {}
    for _, group in itertools.groupby(sorted(ends, key=lambda end: (turn(end), depth[end])), turn):
        work = graph.ordered(group, needs, done)
        exchanges: dict[Node, int] = {}  # how many must come before each node
        for node in work:
            before = max((exchanges.get(x, 0) for x in needs(node)), default=0)
            exchanges[node] = before + (node.op == "move")
        done |= dict.fromkeys(sorted(work, key=lambda x: (exchanges[x], x.op != "move")))
    return list(done)
