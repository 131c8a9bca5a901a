"""Compare and hash trees by their structure.

Two trees are equal if renaming the variables that one defines, one for one, makes it the other. A variable that
is not defined before its use equals only itself. Ignored fields and the sharing of subtrees do not matter.
Scalars compare by type and bits. Time is linear in the number of distinct objects, and nothing recurses.
"""

from typing import Any

from tilewise.ir.interning import key_of
from tilewise.ir.traversal import DICT, KINDS, SCALAR, SEQUENCE, sorted_items
from tilewise.ir.variables import Var


def _parts(value: Any, defining: bool) -> list[tuple[Any, bool]]:
    """Return what a node or container holds, and whether each is in a defining position. Definitions come first."""
    kind = KINDS[type(value)]
    if kind == SEQUENCE:
        return [(item, defining) for item in value]
    if kind == DICT:
        items = sorted_items(value) or value.items()
        return [part for key, item in items for part in ((key, False), (item, defining))]
    layout = value.__layout__
    if isinstance(value, Var):
        return [(getattr(value, name), False) for name in layout.visited if name != "name"]
    parts = [(getattr(value, name), layout.fields[name].defines) for name in layout.visited]
    return sorted(parts, key=lambda part: not part[1])


def _leaf_key(value: object) -> object:
    return key_of(frozenset(value) if isinstance(value, set) else value)


def _representative(parents: dict[int, int], item: int) -> int:
    root = item
    while root in parents:
        root = parents[root]
    while item != root:
        parents[item], item = root, parents[item]
    return root


def structural_equal(left: object, right: object) -> bool:
    """Whether two nodes, containers or scalars are the same up to the names of the variables that they define."""
    if left is right:
        return True
    partners: dict[Var, Var] = {}
    taken: set[Var] = set()
    # Objects already matched, as a union-find forest: a set of pairs is quadratic if the sides share differently.
    # One object can mean different things on the two sides, so ids on the right are negated.
    matched: dict[int, int] = {}
    stack: list[tuple[tuple[Any, bool], tuple[Any, bool]]] = [((left, False), (right, False))]
    while stack:
        (a, defining), (b, _) = stack.pop()
        if type(a) is not type(b):
            return False
        if KINDS[type(a)] >= SCALAR:
            if a is not b and _leaf_key(a) != _leaf_key(b):
                return False
            continue
        if isinstance(a, Var):
            if partners.get(a) is b:
                continue
            if a in partners or b in taken or not (defining or a is b):
                return False
            partners[a] = b
            taken.add(b)
            if not defining:
                continue
        else:
            first, second = _representative(matched, id(a)), _representative(matched, -id(b))
            if first == second:
                continue
            matched[first] = second
        ours, theirs = _parts(a, defining), _parts(b, defining)
        if len(ours) != len(theirs):
            return False
        stack += zip(reversed(ours), reversed(theirs), strict=True)
    return True


def structural_hash(value: object) -> int:
    """Return a hash that is the same for structurally equal values, within this process.

    Raises `ValueError` for a value that contains itself.
    """
    done: dict[int, int | None] = {}  # By id, with None for an object whose parts are being hashed.
    variables = 0
    result: list[int] = []
    stack = [(0, iter([(value, False)]), result)]
    while True:
        owner, parts, hashes = stack[-1]
        for item, defining in parts:
            kind = KINDS[type(item)]
            if kind >= SCALAR:
                hashes.append(hash(_leaf_key(item)))
            elif id(item) in done:
                if (known := done[id(item)]) is None:
                    raise ValueError(f"a {type(item).__name__} that contains itself has no structural hash")
                hashes.append(known)
            elif isinstance(item, Var) and not defining:
                done[id(item)] = id(item)
                hashes.append(id(item))
            else:
                done[id(item)] = None
                start = [id(type(item))]
                if isinstance(item, Var):
                    variables += 1
                    start.append(variables)
                stack.append((id(item), iter(_parts(item, defining)), start))
                break
        else:
            stack.pop()
            if not stack:
                return result[0]
            done[owner] = combined = hash(tuple(hashes))
            stack[-1][2].append(combined)
