"""Decides which members share an Elementwise node.

A group runs where its last member stood, and takes in an earlier one only if nothing between reads that. So
the graph stays sorted, and no cycle can arise.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnx_poolgrad.graph.facts import dims_of
from onnx_poolgrad.graph.tidying import Unused
from onnx_poolgrad.operators.elementwise import INPUTS, MOST_STEPS, OUTPUTS
from onnx_poolgrad.rewrites.fuse.members import Member, usual_count

_NEGLIGIBLE = 1 / 8


@dataclass(eq=False)
class Group:
    members: list[Member]
    """In the graph's order."""
    reads: list[ir.Value]
    whole: list[ir.Value]
    awaited: list[ir.Value]
    results: list[ir.Value]

    @property
    def last(self) -> ir.Node:
        return self.members[-1].node

    @property
    def fits(self) -> bool:
        """The inputs that face the outputs must be whole, or else absent."""
        inputs = len(self.reads) + len(self.awaited) + max(0, len(self.results) - len(self.whole))
        steps, sums = sum(member.steps for member in self.members), {m.axes for m in self.members if m.axes}
        return (
            0 < len(self.results) <= OUTPUTS and inputs <= INPUTS and steps <= MOST_STEPS and len(sums) <= 1
        )


class Grouping:
    def __init__(
        self,
        graph: ir.Graph,
        members: Sequence[Member],
        stretches: Mapping[ir.Node, int],
        backward: Collection[ir.Node],
        spared: Unused,
    ) -> None:
        self._stretches, self._backward = stretches, backward
        self._places = {node: place for place, node in enumerate(graph)}
        # As they will be: a member may read past a node, which is then left without readers.
        self._readers: dict[ir.Value, list[ir.Node]] = {}
        taken = {member.node: member for member in members}
        for node in reversed(graph):
            if node in spared or any(y.is_graph_output() or self._is_read(y) for y in node.outputs):
                for x in (
                    taken[node].reads + taken[node].awaited if node in taken else filter(None, node.inputs)
                ):
                    self._readers.setdefault(x, []).append(node)
        self._groups = {member.node: self._group_of([member]) for member in members}
        self._groups = {node: group for node, group in self._groups.items() if group.fits}

    def groups(self) -> list[Group]:
        """Chains come first, since they save the most. Then those that share a tensor may join."""
        for is_for_chains in (True, False):
            for node in reversed(self._groups):
                is_moving = self._groups[node].last is node
                while is_moving:
                    is_moving = self._sink(self._groups[node], is_for_chains)
        return [group for node, group in self._groups.items() if group.last is node]

    def dies_in(self, x: ir.Value, group: Group) -> bool:
        is_own = x.producer() is not None and not x.is_graph_output()
        return is_own and max(self._reading_places(x)) <= self._places[group.last]

    def _is_read(self, y: ir.Value) -> bool:
        return y in self._readers or self._is_captured(y)

    def _is_captured(self, y: ir.Value) -> bool:
        return any(use.node.graph is not y.graph for use in y.uses())

    def _reading_places(self, x: ir.Value) -> Iterator[int]:
        for node in self._readers.get(x, ()):
            yield self._places[self._groups[node].last if node in self._groups else node]
        if self._is_captured(x):
            yield -1  # A subgraph might read it anywhere.

    def _group_of(self, members: list[Member]) -> Group:
        nodes, made = {m.node for m in members}, [member.result for member in members]
        reads = list(dict.fromkeys(x for member in members for x in member.reads if x not in made))
        whole = {x for member in members for x in member.whole}
        results = [
            y
            for y in made
            if y.is_graph_output() or self._is_captured(y) or not nodes.issuperset(self._readers.get(y, ()))
        ]
        awaited = [x for member in members for x in member.awaited]
        return Group(members, reads, [x for x in reads if x in whole], awaited, results)

    def _sink(self, group: Group, is_for_chains: bool) -> bool:
        """Whether it has joined a later group."""
        shared = [member.result for member in group.members if not member.axes]
        shared += [] if is_for_chains else group.whole
        near = {self._groups.get(node) for x in shared for node in self._readers.get(x, ())}
        later = [other for other in near if other and self._places[other.last] > self._places[group.last]]
        for other in sorted(later, key=lambda other: self._places[other.last]):
            if set(shared).isdisjoint(other.whole) or not self._may_wait_for(group, other):
                continue
            joined = self._group_of(sorted(group.members + other.members, key=lambda m: self._places[m.node]))
            if joined.fits and (not is_for_chains or set(shared).isdisjoint(joined.results)):
                self._groups.update((member.node, joined) for member in joined.members)
                return True
        return False

    def _may_wait_for(self, group: Group, other: Group) -> bool:
        """The forward pass must run without the backward one, and waiting must not hold more memory."""
        own, place = self._places[group.last], self._places[other.last]
        sums = {member.result for member in group.members if member.axes}
        if (group.last in self._backward) != (other.last in self._backward) or not sums.isdisjoint(
            other.reads
        ):
            return False
        if any(own != reading < place for y in group.results for reading in self._reading_places(y)):
            return False
        if self._stretches[group.last] == self._stretches[other.last]:
            return True
        held = [x for x in group.reads if x not in other.reads and self.dies_in(x, other)]
        return _count(held) <= (1 + _NEGLIGIBLE) * _count(group.results)


def _count(values: Sequence[ir.Value]) -> int:
    return sum(usual_count(dims_of(x)) for x in values)
