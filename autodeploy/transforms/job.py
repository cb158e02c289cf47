"""What a pass is given."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch.fx import GraphModule, Node

from autodeploy.config import Config
from autodeploy.custom_ops.registry import Target
from autodeploy.export import Exported
from autodeploy.graph.editor import Editor
from autodeploy.graph.nodes import origin
from autodeploy.transforms.matcher import Decline, Rule, apply_rule
from autodeploy.transforms.patterns import Pattern
from autodeploy.transforms.report import Declined, PassReport


@dataclass(frozen=True)
class Job:
    """One run of one pass. The pass manager times it, then tidies and verifies the graph."""

    module: GraphModule  # the graph to rewrite
    edit: Editor
    options: Any  # an instance of the pass's options model
    report: PassReport
    config: Config
    target: Target
    exported: Exported

    def rewrite(self, pattern: Pattern, rule: Rule) -> None:
        apply_rule(self.edit, pattern, rule, self.report)

    @contextmanager
    def site(self, node: Node) -> Iterator[Editor]:
        """For a rewrite with no pattern: the block counts as a match, unless it raises Decline."""
        try:
            yield self.edit.at(node)
        except Decline as decline:
            self.decline(node, str(decline))
        else:
            self.report.matches += 1

    def calls_of(self, target: Any) -> list[Node]:
        return self.module.graph.find_nodes(op="call_function", target=target)

    def decline(self, node: Node, reason: str) -> None:
        self.report.declined.append(Declined(reason, *origin(node)))
