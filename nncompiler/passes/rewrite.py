"""Make a new graph from an old one by rules, in one sweep."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import TypeAlias

from ..ir import Graph, Node
from ..ir.graph import Layers, postorder
from ..ir.transform import with_inputs

_MOST_LAYERS = 64  # Keeps a long chain that collapses into one node from taking quadratic time.


class Uses:
    """Reference counts, kept exact while nodes are replaced, and the layers of every live node."""

    def __init__(self) -> None:
        self._counts: Counter[Node] = Counter()
        self.layers: dict[Node, Layers] = {}

    def is_private(self, node: Node) -> bool:
        """Whether exactly one thing reads `node`, being a graph output included."""
        return self._counts[node] == 1

    def add(self, node: Node, references: int) -> list[Node]:
        """Count references to `node`, and return the nodes behind it that were not live before."""
        born = postorder([node], known=self.layers)
        self._counts[node] += references
        for made in born:
            self._counts.update(made.inputs)
            self.layers[made] = ()
        return born

    def drop(self, node: Node, references: int) -> Layers:
        """Release references to `node`, and return the layers of the nodes that die with them, earliest first."""
        layers: Layers = ()
        pending = [(node, references)]
        while pending:
            node, references = pending.pop()
            self._counts[node] -= references
            if self._counts[node] == 0:
                del self._counts[node]
                layers = self.layers.pop(node) + layers
                pending.extend((operand, 1) for operand in node.inputs)
        return tuple(islice(dict.fromkeys(layers), _MOST_LAYERS))

    def label(self, nodes: Iterable[Node], layers: Layers) -> None:
        self.layers.update((node, layers) for node in nodes if node.inputs)


Rule: TypeAlias = Callable[[Node, Uses], Node | None]


def rewrite(graph: Graph, rules: Sequence[Rule]) -> Graph:
    """Apply rules to each node, inputs first, until none has anything to offer for it."""
    references = Counter(operand for node in graph.nodes for operand in node.inputs)
    references.update([*graph.inputs.values(), *graph.roots])
    uses = Uses()
    new: dict[Node, Node] = {}
    for old in graph.nodes:
        node = with_inputs(old, [new[operand] for operand in old.inputs])
        uses.label(uses.add(node, references[old]), graph.layers.get(old, ()))
        for operand in node.inputs:
            uses.drop(operand, 1)  # The reference that `old` was promised is now held by `node`.
        while better := next(filter(None, (rule(node, uses) for rule in rules)), None):
            born = uses.add(better, references[old])
            uses.label(born, uses.drop(node, references[old]))
            node = better
        new[old] = node
        for operand in old.inputs:
            if graph.users[operand][-1] is old and operand not in graph.results and operand.inputs:
                new.pop(operand, None)  # Lets go of constants that later rules have folded again.
    return graph.rebuilt(new, uses.layers)
