"""Make a value that is computed twice have the same bits both times.

A step's order of summation follows from its node and from the tiles of its reduced axes. So it is enough that all the
steps of one sum have the same such tiles.
"""

from collections import Counter

from tilewise.graph.nodes import Contract, Operation, Reduce
from tilewise.graph.reducers import REDUCERS
from tilewise.schedule.forest import Forest
from tilewise.schedule.nest import Key, Kind
from tilewise.schedule.tiles import Choice


def make_sums_agree(forest: Forest, choices: list[Choice]) -> tuple[list[Choice], set[Operation]] | None:
    """The choices with each repeated sum in the smallest tiles that any gives it, and those sums."""
    while True:
        works = (work for choice in choices for work in choice.skeleton.works if work.result is not None)
        steps = Counter(work.value for work in works if work.kind in (Kind.COMPUTE, Kind.MULTIPLY))
        repeated = {value for value, count in steps.items() if count > 1 and _rounds(value)}
        smallest: dict[tuple[Operation, int], int] = {}
        for key, size in (item for choice in choices for item in choice.tiling.sizes.items()):
            if not isinstance(key, int) and key[0] in repeated and key[1] >= len(key[0].shape):
                smallest[key] = min(size, smallest.get(key, size))
        agreeing = []
        for skeleton, tiling, _ in choices:
            own: dict[Key, int] = {key: size for key, size in smallest.items() if key[0] in skeleton.nest.absorbed}
            if not (choice := forest.search(skeleton.nest).evaluate(tiling._replace(sizes={**tiling.sizes, **own}))):
                return None
            agreeing.append(choice)
        # New loops can make new instances, and so repeat further sums.
        if all(new is old for new, old in zip(agreeing, choices, strict=True)):
            return choices, repeated
        choices = agreeing


def _rounds(value: Operation) -> bool:
    if isinstance(value, Reduce):
        return any(REDUCERS[fold.reducer].rounds and fold.terms[0].dtype[0] == "f" for fold in value.folds)
    return isinstance(value, Contract)
