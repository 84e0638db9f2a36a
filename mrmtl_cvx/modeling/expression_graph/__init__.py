"""CVXPY expressions as plain data: a list of nodes, each an operation on earlier ones.

A node is a dict such as {"op": "sum", "args": [2], "axis": 1}. It holds only numbers, text, lists and arrays,
so both file formats can store it. docs/case-format.md specifies the operations.
"""

from .building import build_expressions, validate_nodes
from .operations import Node
from .printing import format_nodes
from .recording import NodeRecorder, UnknownAtomError

__all__ = ["Node", "NodeRecorder", "UnknownAtomError", "build_expressions", "format_nodes", "validate_nodes"]
