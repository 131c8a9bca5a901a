"""The programs made of products, as loops over blocks that fit the budget.

Each thread takes whole blocks, multiplies with single-threaded BLAS, and does the rest in one Numba loop while the
block is in cache. A thread's buffers are made once a call.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from threadpoolctl import ThreadpoolController

from benchmarks.specialists.kernels import exp32, f32, greatest, serial
from tilewise.host import usable_cpus

_THREADS = usable_cpus()
_POOL, _BLAS = ThreadPoolExecutor(_THREADS), ThreadpoolController()
_WORDS = 2000
_PACKING_BYTES = 3 * 10**6
"""What BLAS keeps for a thread, which counts as scratch."""


def _on_threads(work: Callable[[Iterator], object], tasks: Iterable) -> list:
    """What `work` returns in each thread. All take their tasks from one iterator."""
    remaining = iter(list(tasks))
    with _BLAS.limit(limits=1, user_api="blas"):
        return list(_POOL.map(work, [remaining] * _THREADS))


def _block_size(extent: int, item_bytes: int, budget_bytes: int, most: int) -> int:
    """The largest that fits a thread's part of the budget, evened out so that the threads have equal work."""
    fitting = max(1, min(most, (budget_bytes // _THREADS - _PACKING_BYTES) // item_bytes))
    return -(-extent // (_THREADS * -(-extent // (fitting * _THREADS))))


def _product(a: np.ndarray, b: np.ndarray, buffer: np.ndarray) -> np.ndarray:
    """At the start of a flat buffer."""
    return np.matmul(a, b, out=buffer[: len(a) * b.shape[1]].reshape(len(a), -1))


def vocabulary_entropy(hidden, embedding, budget_bytes):
    rows = _block_size(len(hidden), 4 * _WORDS, budget_bytes, 512)
    result = np.empty(len(hidden), f32)

    def work(starts):
        buffer = np.empty(rows * _WORDS, f32)
        for start in starts:
            block = hidden[start : start + rows] / f32(16)
            tops, sums, moments = np.full(len(block), -1e30, f32), np.zeros(len(block)), np.zeros(len(block))
            for word in range(0, len(embedding), _WORDS):
                _add_logits(_product(block, embedding[word : word + _WORDS].T, buffer), tops, sums, moments)
            result[start : start + rows] = np.log(sums) - moments / sums

    _on_threads(work, range(0, len(hidden), rows))
    return result


@serial
def _add_logits(logits, tops, sums, moments):
    """The sums of exp(z) and of z exp(z), where z is a logit less the greatest so far."""
    for i in range(len(logits)):
        top, total, moment = max(tops[i], greatest(logits[i])), f32(0), f32(0)
        for j in range(logits.shape[1]):
            z = logits[i, j] - top
            weight = exp32(z)
            total, moment = total + weight, moment + weight * z
        shift = tops[i] - top
        moments[i] = np.exp(shift) * (moments[i] + shift * sums[i]) + moment
        tops[i], sums[i] = top, np.exp(shift) * sums[i] + total


def mlp_block(x, up, down, budget_bytes):
    rows = _block_size(len(x), 4 * up.shape[1], budget_bytes, 1024)
    result = np.empty_like(x)

    def work(starts):
        buffer = np.empty(rows * up.shape[1], f32)
        for start in starts:
            block, out = x[start : start + rows], result[start : start + rows]
            _normalise(block, out)
            h = _product(out, up, buffer)
            _gelu(h.ravel())
            np.matmul(h, down, out=out)
            out += block

    _on_threads(work, range(0, len(x), rows))
    return result


@serial
def _normalise(x, result):
    rows, width = x.shape
    for i in range(rows):
        total = squares = f32(0)
        for j in range(width):
            total += x[i, j]
        mean = total / f32(width)
        for j in range(width):
            squares += (x[i, j] - mean) ** 2
        scale = f32(1 / (22 * np.sqrt(squares / width + 1e-5)))
        for j in range(width):
            result[i, j] = (x[i, j] - mean) * scale


@serial
def _gelu(h):
    for j in range(len(h)):
        twice = f32(2 * 0.7978845608) * (h[j] + f32(0.044715) * h[j] * h[j] * h[j])
        h[j] = h[j] / (f32(45) + f32(45) * exp32(min(-twice, f32(60))))


def df_mp2(b, e_occ, e_vir, budget_bytes):
    _, o, v = b.shape
    count = _block_size(o, 8 * v * v, budget_bytes, 8)
    occupied, virtual = 1.0 + e_occ**2, e_vir**2

    def work(tasks):
        buffer, energy = np.empty(count * v * v), 0.0
        for i, start in tasks:
            g = _product(b[:, start : min(start + count, i + 1)].reshape(len(b), -1).T, b[:, i], buffer)
            for j, pair in enumerate(g.reshape(-1, v, v), start):
                energy += (1 if i == j else 2) * _pair_energy(pair, occupied[i] + occupied[j], virtual)
        return energy

    return np.sum(_on_threads(work, ((i, start) for i in range(o) for start in range(0, i + 1, count))))


@serial
def _pair_energy(g, occupied, virtual):
    energy = 0.0
    for a in range(len(g)):
        for b in range(a):
            x, y = g[a, b], g[b, a]
            energy -= 2.0 * (x * x + y * y - x * y) / (occupied + virtual[a] + virtual[b])
        energy -= g[a, a] ** 2 / (occupied + 2.0 * virtual[a])
    return energy


def df_ladder(b, t2, budget_bytes):
    """The integrals of (b, a) are those of (a, b) transposed, so they meet the amplitudes both ways round."""
    v, amplitudes = b.shape[1], t2.reshape(-1, *t2.shape[2:])
    both = np.concatenate([amplitudes.transpose(0, 2, 1), amplitudes]).reshape(-1, v * v)
    firsts, seconds = np.tril_indices(v)
    count = _block_size(len(firsts), 8 * v * v, budget_bytes - both.nbytes, 512)
    result = np.empty_like(amplitudes)

    def work(starts):
        buffer = np.empty((count, v * v))
        for start in starts:
            first, second = firsts[start : start + count], seconds[start : start + count]
            for a, row, length in zip(*np.unique(first, return_index=True, return_counts=True), strict=True):
                _product(b[:, second[row] : second[row] + length].reshape(len(b), -1).T, b[:, a], buffer[row:].ravel())
            result[:, first, second], result[:, second, first] = np.split(both @ buffer[: len(first)].T, 2)

    _on_threads(work, range(0, len(firsts), count))
    return result.reshape(t2.shape)


def triples(t2, ovvv, ooov, e_occ, e_vir, budget_bytes):
    """A block is all orders of three occupied orbitals, which is the least that the formula allows."""
    o, _, v, _ = t2.shape
    left = np.concatenate([t2, -ooov.transpose(0, 1, 3, 2)], axis=3)
    right = np.concatenate([ovvv, t2], axis=1).reshape(o, v + o, v * v)
    occupied, virtual = e_occ**2, e_vir**2

    def work(tasks):
        w, energy = np.empty((6, v, v, v)), 0.0
        for triple in tasks:
            orders = sorted(set(itertools.permutations(triple)))
            for i, group in itertools.groupby(orders, key=lambda order: order[0]):
                rows = [orders.index(order) for order in group]
                _product(np.concatenate([left[orders[row][1:]] for row in rows]), right[i], w[rows[0] :].ravel())
            swaps = np.array([(orders.index((j, i, k)), orders.index((k, j, i))) for i, j, k in orders])
            energy += _triple_energy(w, swaps, 1.0 + occupied[list(triple)].sum(), virtual)
        return energy

    return np.sum(_on_threads(work, itertools.combinations_with_replacement(range(o), 3))) / 36.0


@serial
def _triple_energy(w, swaps, occupied, virtual):
    v = len(virtual)
    x, squares = np.empty((v, v, v)), np.zeros((v, v, v))
    for n in range(len(swaps)):
        flat, own, first, second = x.ravel(), w[n].ravel(), w[swaps[n, 0]].ravel(), w[swaps[n, 1]].ravel()
        for m in range(len(flat)):
            flat[m] = own[m] - first[m] - second[m]
        for b in range(v):
            for a in range(v):
                for c in range(v):
                    squares[b, a, c] += (x[a, b, c] - x[b, a, c] - x[c, b, a]) ** 2
    energy = 0.0
    for b in range(v):
        for a in range(v):
            for c in range(v):
                energy -= squares[b, a, c] / (occupied + virtual[a] + virtual[b] + virtual[c])
    return energy


def dmrg_matvec(left, w1, w2, right, psi, budget_bytes):
    bond = len(left)
    w = np.einsum("wxus,xyvt->uvywst", w1, w2).reshape(left.shape[1] * psi.shape[1] * psi.shape[2], -1)
    rows = _block_size(bond, 8 * len(w) * bond, budget_bytes, 128)
    result = np.empty_like(psi)

    def work(starts):
        buffer = np.empty(rows * len(w) * bond)
        for start in starts:
            x = _product(left[start : start + rows].reshape(-1, bond), psi.reshape(bond, -1), buffer)
            for row in x.reshape(-1, len(w), bond):
                row[...] = w @ row
            _product(x.reshape(-1, right[0].size), right.reshape(bond, -1).T, result[start:].ravel())

    _on_threads(work, range(0, bond, rows))
    return result


def df_fock(b, orbitals, budget_bytes):
    integrals, (n, occupied) = b.T, orbitals.shape
    count = _block_size(len(integrals), 8 * n * occupied, budget_bytes - 8 * n * n * 3 * _THREADS, 6)
    density = (orbitals @ orbitals.T).ravel()

    def work(starts):
        fock = np.zeros((n, n))
        for start in starts:
            block = integrals[start : start + count]
            half = (orbitals.T @ block).reshape(-1, n)
            _add_coulomb(block.reshape(len(block), -1), density, fock.ravel())
            fock -= half.T @ half
        return fock

    return functools.reduce(np.add, _on_threads(work, range(0, len(integrals), count))).T


@serial
def _add_coulomb(integrals, density, fock):
    for row in integrals:
        fitted = 0.0
        for j in range(len(row)):
            fitted += row[j] * density[j]
        for j in range(len(row)):
            fock[j] += 2.0 * fitted * row[j]
