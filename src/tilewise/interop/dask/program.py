"""A program that runs on a cluster. It is called as a local one is, and hands Dask its tasks a stage at a time.

Arguments travel as part of the graph, not by `scatter`, so that Dask can make again whatever a dead worker held.
"""

import operator
import pickle
import string
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.task_spec import DataNode, List, TaskRef
from dask.task_spec import Task as Call
from numpy.lib.stride_tricks import as_strided

from tilewise import pipeline, programs
from tilewise.graph.nodes import Graph, Output
from tilewise.interop.dask import cluster, worker
from tilewise.interop.dask.arrays import Distributed, chunks_of
from tilewise.options import Options
from tilewise.runtime import arrays, files, progress
from tilewise.runtime.arrays import Array
from tilewise.runtime.files import File
from tilewise.runtime.image import Result
from tilewise.schedule.cluster.grid import ClusterTarget
from tilewise.schedule.cluster.stages import Box, Stored
from tilewise.schedule.cluster.tasks import Distribution, Kind, Task
from tilewise.schedule.plan import Plan

_LEAST_NAP_SECONDS, _TICK_SECONDS = 0.002, 0.25
_NAP_SHARE = 0.005
"""Of the time that a stage has taken so far."""
_MOST_FETCHED_BYTES = 2**26
_BATCH_BYTES = 2**24


def for_plan(graph: Graph, plan: Plan, options: Options) -> Callable[..., list[Any]]:
    on_cluster = isinstance(plan.target, ClusterTarget)
    return ClusterProgram(graph, plan, options) if on_cluster else pipeline.make_program(plan)


class ClusterProgram:
    """It plans again when the number or the kind of the workers has changed."""

    def __init__(self, graph: Graph, plan: Plan, options: Options) -> None:
        self._graph, self._options = graph, options
        self._prepared = Distribution(plan), worker.Parcel.of(plan)

    def __call__(
        self, arguments: Sequence[Any], destinations: Mapping[int, Any] | None = None, options: Options | None = None
    ) -> list[Any]:
        if cluster.describe(self._options)[0] != self._prepared[0].target:
            plan = programs.make_plan(lambda: self._graph, self._options)
            self._prepared = Distribution(plan), worker.Parcel.of(plan)
        given = dict(destinations or {})
        run = _Run(self._options.executor, *self._prepared, arguments, list(given.values()))
        try:
            run.compute((options or self._options).progress)
            return [run.result(position, given.get(position)) for position in range(len(self._graph.outputs))]
        finally:
            run.futures.clear()  # A traceback would keep them, and so the work going.


class _Sent(DataNode):  # type: ignore[misc]
    """A piece of an argument. Its key is unique, which spares Dask a hash of the contents to name the graph by."""

    __slots__ = ()

    def __dask_tokenize__(self) -> Any:
        return self.key


class _Run:
    def __init__(
        self,
        client: Any,
        distribution: Distribution,
        parcel: worker.Parcel,
        arguments: Sequence[Any],
        destinations: Sequence[Any],
    ) -> None:
        self.client, self.distribution = client, distribution
        self.arguments, self.destinations = arguments, destinations
        self.parcel, self.token = parcel, uuid.uuid4().hex
        self.results = {task for stored, _ in distribution.results.values() for task in distribution.pieces[stored]}
        self.futures: dict[Task | None, Any] = {}
        """Of the pieces that are still needed, and under None of the plan."""
        self.keys: dict[Task | None, Any] = {None: f"tilewise-plan-{self.token}"}
        stored = {n: each for n, each in enumerate(arguments) if isinstance(each, File)}
        self.chunks = {n: each.array.to_delayed() for n, each in stored.items() if isinstance(each, Distributed)}
        # As bytes, so that the scheduler does not open them, and so that an error in opening one is a task's.
        self.files = {n: pickle.dumps(each) for n, each in stored.items() if n not in self.chunks}

    def compute(self, wish: bool | None) -> None:
        stages = self.distribution.tasks
        last = {need: number for number, tasks in enumerate(stages) for task in tasks for need in task.needs}
        last |= dict.fromkeys(self.results, len(stages))
        seconds = [sum(phase.seconds for phase in stage.phases) + 1e-3 for stage in self.distribution.stages]
        number, watched = 0, list[Any]()

        def done() -> float:
            share = sum(future.done() for future in watched) / max(len(watched), 1)
            return float(sum(seconds[:number]) + share * seconds[number]) / sum(seconds)

        bar = progress.Progress(wish, done)
        try:
            for number, tasks in enumerate(stages):
                watched = self._submit(number, [task for task in tasks if last.get(task, 0) > number], wish)
                self._wait(watched, bar.tick)
                self.futures = {t: f for t, f in self.futures.items() if t is None or last[t] > number}
        finally:
            watched.clear()
            bar.close()

    def _submit(self, number: int, kept: list[Task], wish: bool | None) -> list[Any]:
        """The futures to wait for."""
        tasks = self.distribution.tasks[number]
        # Dask learns how long the tasks of one name take, and drops what is not a letter from the name.
        digest = int.from_bytes(self.parcel.digest[:8]) + number
        name = "".join(string.ascii_lowercase[digest // 26**place % 26] for place in range(7))
        for index, task in enumerate(tasks):
            kind = "result" if task in self.results else task.kind.name.lower()
            self.keys[task] = f"tilewise-{kind}-{name}-{self.token}", index
        # The future of a shard keeps its piece, so one is asked for only to show progress, and of small pieces.
        marks = [t for t in tasks if t.is_partial and t.stored and t.stored.nbytes(t.box) < 1024 and wish is not False]
        watched = [*kept, *marks]
        own, batches = set(tasks), _batches(tasks)
        last = {need: place for place, batch in enumerate(batches) for task in batch for need in task.needs}
        last |= dict.fromkeys(watched, len(batches))
        for place, batch in enumerate(batches):
            self._submit_batch(number, batch, [task for task in batch if last.get(task, 0) > place])
            for need in (need for task in batch for need in task.needs if need in own and last[need] == place):
                self.futures.pop(need, None)
        return [self.futures[task] for task in (None, *watched)]

    def _submit_batch(self, number: int, tasks: Sequence[Task], kept: Sequence[Task]) -> None:
        graph = {self.keys[task]: self._node(number, task) for task in tasks}
        for position in {position for task in tasks for position in task.loads} & self.chunks.keys():
            graph |= self.chunks[position].flat[0].dask
        wanted: list[Task | None] = [*kept]
        if None not in self.futures:
            graph[self.keys[None]] = DataNode(self.keys[None], self.parcel)
            wanted.append(None)
        with dask.config.set({"distributed.admin.large-graph-warning-threshold": 2**62}):
            futures = self.client.get(graph, [self.keys[task] for task in wanted], sync=False)
        self.futures |= zip(wanted, futures, strict=True)

    def _wait(self, futures: list[Any], tick: Callable[[], None]) -> None:
        """Each timeout of `distributed.wait` would leave a cycle that keeps the futures, and so the workers' memory."""
        start = time.monotonic()
        while not all(future.status == "finished" for future in futures):
            time.sleep(min(_LEAST_NAP_SECONDS + (time.monotonic() - start) * _NAP_SHARE, _TICK_SECONDS))
            for future in futures:
                if future.status in ("error", "cancelled"):
                    try:
                        future.result()
                    except BaseException:
                        future.release()  # The client keeps the error, whose traceback keeps the future.
                        raise
            tick()

    def _node(self, number: int, task: Task) -> Any:
        key, parcel, stored = self.keys[task], TaskRef(self.keys[None]), task.stored
        needs = [TaskRef(self.keys[need]) for need in task.needs]
        if task.kind is Kind.RUN:
            cut = {
                position: dict(chunk for box in boxes for chunk in chunks_of(self.arguments[position].array, box))
                for position, boxes in task.loads.items()
                if position in self.chunks
            }
            chunks = [TaskRef(self.chunks[position][index].key) for position in cut for index in cut[position]]
            own = {position: self.files[position] for position in task.loads if position in self.files}
            plain = task.shard, own, {position: [*each.values()] for position, each in cut.items()}
            return Call(key, worker.run, parcel, *(DataNode(None, each) for each in plain), List(*chunks), *needs)
        assert stored is not None
        if task.kind is Kind.SEND:
            return _Sent(key, (self._sent(stored, task.box),))
        if task.kind is Kind.GATHER:
            box, *boxes = (tuple(each.box[axis] for axis in stored.order) for each in (task, *task.needs))
            return Call(key, worker.gather, box, boxes, *needs)
        place = self.distribution.stages[number].kept.index(stored)
        if task.kind is Kind.PICK:
            return Call(key, operator.getitem, *needs, place)
        return Call(key, worker.merge, parcel, number, place, *needs)

    def _sent(self, stored: Stored, box: Box) -> Array:
        part = np.asarray(self.arguments[stored.buffers[0].position])[_index(box)]
        # Workers that are threads of this process are handed the array itself, and may need it again after a write.
        is_written = any(isinstance(each, np.ndarray) and np.may_share_memory(part, each) for each in self.destinations)
        return np.array(part.transpose(stored.order), order="C", copy=is_written or None)

    def result(self, position: int, destination: Any) -> Any:
        output = self.distribution.plan.graph.outputs[position]
        if isinstance(destination, File):
            if output.value is not None:
                self._save(self._on_workers(position, output), destination)
            return destination
        layout = Result(output.shape, output.dtype, output.strides)
        made = arrays.allocator(layout)() if destination is None else arrays.checked(destination, layout)
        if output.value is not None:
            stored, part = self.distribution.results[position]
            view, pieces = as_strided(made, output.value.shape, output.value_strides), self.distribution.pieces[stored]
            count = max(1, self._fetched_bytes // max(stored.nbytes(task.box) for task in pieces))
            for batch in (pieces[start : start + count] for start in range(0, len(pieces), count)):
                for task, piece in zip(batch, self.client.gather([self.futures[t] for t in batch]), strict=True):
                    view[_index(task.box)] = _part(piece, part, stored.order)
        return made

    @property
    def _fetched_bytes(self) -> int:
        return min(self.distribution.plan.budget_bytes // 4, _MOST_FETCHED_BYTES)

    def _on_workers(self, position: int, output: Output) -> Any:
        """A result in C order as a `dask.array`, whose chunks are its pieces."""
        stored, part = self.distribution.results[position]
        pieces, name = self.distribution.pieces[stored], f"tilewise-result-{uuid.uuid4().hex}"
        ranges = [sorted({t.box[axis] for t in pieces}, key=lambda r: r.start) for axis in range(len(stored.box))]
        keys = {task: (name, *map(list.index, ranges, task.box)) for task in pieces}
        graph = {key: Call(key, _part, self.futures[task], part, stored.order) for task, key in keys.items()}
        array = da.Array(graph, name, tuple(tuple(map(len, each)) for each in ranges), dtype=output.dtype)
        order = sorted(range(array.ndim), key=lambda axis: -output.value_strides[axis])
        return array.transpose(order).reshape(output.shape)

    def _save(self, array: Any, file: File) -> None:
        """This process writes, since few formats let several write at once."""
        if isinstance(file, Distributed):
            file.receive(array)
            return
        medium, write = file.medium(writing=True), files.Writer(file)
        cell = files.grouped(medium.chunks, file.shape, file.dtype.itemsize, self._fetched_bytes)
        for box, index in files.cells(tuple(map(range, file.shape)), cell):
            write(box, np.asarray(self.client.compute(array[index]).result()))
        write.finish()


def _batches(tasks: Sequence[Task]) -> list[list[Task]]:
    """Dask starts on a graph once it has all of it. With several, the first shards run while later pieces travel."""
    batches, sent_bytes = [list[Task]()], 0
    for task in tasks:
        if task.kind is Kind.SEND and task.stored is not None:
            if sent_bytes >= _BATCH_BYTES and batches[-1][-1].kind is not Kind.SEND:
                batches.append([])
                sent_bytes = 0
            sent_bytes += task.stored.nbytes(task.box)
        batches[-1].append(task)
    return batches


def _index(box: Box) -> tuple[Any, ...]:
    return (*files.slices(box), ...)


def _part(piece: worker.Piece, part: int, order: tuple[int, ...]) -> Array:
    return piece[part].transpose(np.argsort(order).tolist())
