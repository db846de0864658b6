"""The expression graph. Equal expressions are one object, so identity is equality."""

from __future__ import annotations

import functools
import hashlib
import math
import threading
import zlib
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

import jax
import numpy as np


@dataclass(eq=False)
class Op:
    """A JAX primitive with its parameters. `body` is the plain form of a custom derivative."""

    name: str
    params: Mapping[str, Any]
    bind: Callable[..., Any]
    body: Callable[[Sequence[Node]], list[Node]] | None = field(default=None, repr=False)
    #: Whether this indexes an array with no `mode` given, so that out of bounds is an error.
    checks_bounds: bool = False


class Node:
    """A variable, a constant, or an operation on other nodes.

    An operation with several results has a tuple as its `aval`, and `pick` nodes read from it.
    """

    __slots__ = ("__weakref__", "aval", "fingerprint", "inputs", "name", "op", "sole", "value")

    def __init__(self, aval: Any, fingerprint: int) -> None:
        self.aval = aval
        #: Equal in every process for the same expression; independent of an operation's parameters.
        self.fingerprint = fingerprint
        self.op: Op | None = None
        self.inputs: tuple[Node, ...] = ()
        self.name: Hashable = None
        self.value: Any = None
        #: The name of the only variable below this node, if there is exactly one.
        self.sole: Hashable = None

    @property
    def shape(self) -> tuple[int, ...]:
        return () if isinstance(self.aval, tuple) else self.aval.shape

    @property
    def dtype(self) -> Any:
        return self.aval.dtype

    @property
    def size(self) -> int:
        avals = self.aval if isinstance(self.aval, tuple) else (self.aval,)
        return sum(math.prod(aval.shape) for aval in avals)

    @property
    def is_constant(self) -> bool:
        return self.value is not None

    @property
    def kind(self) -> str:
        """The operation's name, or "constant" or "variable"."""
        return self.op.name if self.op else "constant" if self.is_constant else "variable"

    def __repr__(self) -> str:
        return f"<{self.name or self.kind} {self.aval}>"


@functools.lru_cache(maxsize=4096)
def get_aval(shape: tuple[int, ...], dtype: Any, weak_type: bool = False) -> Any:
    """Return `jax.core.ShapedArray`, which is slow to construct."""
    return jax.core.ShapedArray(shape, dtype, weak_type=weak_type)


_nodes: WeakValueDictionary[Hashable, Node] = WeakValueDictionary()
_lock = threading.Lock()


def _intern(key: Hashable, node: Node) -> Node:
    """Return `node`, or an equal node that another thread has just interned."""
    with _lock:
        return _nodes.setdefault(key, node)


def variable(name: Hashable, shape: Sequence[int], dtype: Any, weak: bool = False) -> Node:
    """Return an input of the graph."""
    aval = jax.core.ShapedArray(tuple(shape), dtype, weak_type=weak)
    key = ("variable", name, aval)
    if (node := _nodes.get(key)) is None:
        node = Node(aval, zlib.crc32(f"{name}{aval.shape}".encode()))
        node.name = node.sole = name
        node = _intern(key, node)
    return node


def constant(value: Any, weak: bool = False) -> Node:
    """Return the node of a read-only copy of `value`."""
    array = np.asarray(value)
    content = array.tobytes()
    if len(content) > 32:
        content = hashlib.sha1(content, usedforsecurity=False).digest()
    key = (content, array.shape, array.dtype, weak)
    if (node := _nodes.get(key)) is None:
        aval = jax.core.ShapedArray(array.shape, array.dtype, weak_type=weak)
        node = Node(aval, zlib.crc32(content))
        node.value = array.copy()
        node.value.flags.writeable = False
        node = _intern(key, node)
    return node


def operation(op: Op, inputs: Sequence[Node], aval: Any) -> Node:
    """Return the unsimplified node for `op` on `inputs`. `derive` also simplifies."""
    key = (op, *inputs)
    if (node := _nodes.get(key)) is None:
        hashes = (zlib.crc32(op.name.encode()), *(source.fingerprint for source in inputs))
        node = Node(aval, hash(hashes))
        node.op, node.inputs = op, tuple(inputs)
        variable_names = {source.sole for source in inputs if not source.is_constant}
        node.sole = variable_names.pop() if len(variable_names) == 1 else None
        node = _intern(key, node)
    return node


def ancestors(outputs: Iterable[Node], known: Container[Node] = ()) -> list[Node]:
    """Return `outputs` and their ancestors in topological order, not descending into `known`."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(node, False) for node in reversed(list(outputs))]
    while stack:
        node, is_expanded = stack.pop()
        if is_expanded:
            order.append(node)
        elif node not in seen and node not in known:
            seen.add(node)
            stack.append((node, True))
            stack.extend([(source, False) for source in reversed(node.inputs)])
    return order


def rewrite(
    outputs: Sequence[Node], rule: Callable[[Node, list[Node]], Node], done: dict[Node, Node]
) -> list[Node]:
    """Rebuild each operation as `rule(node, new_inputs)`. `done` maps old to new, and grows."""
    for node in ancestors(outputs, done):
        done[node] = rule(node, [done[source] for source in node.inputs]) if node.op else node
    return [done[node] for node in outputs]
