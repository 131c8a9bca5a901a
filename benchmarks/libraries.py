"""Calls of other people's code, as installed, with seeded inputs. The tests run them small.

Each function here takes a scale for the extents, imports its library, and returns a `LibraryCall`.
"""

import functools
import importlib
import os
from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np


class LibraryCall(NamedTuple):
    fn: Callable
    arguments: tuple
    modules: tuple[str, ...] = ()
    branches: bool = False
    """The library looks at a value, so there are breaks."""


def _scaled(scale: float, *extents: int) -> list[int]:
    return [max(3, round(extent * scale)) for extent in extents]


def _antisymmetric(x: np.ndarray, *pairs: tuple[int, int]) -> np.ndarray:
    for pair in pairs:
        x = x - x.swapaxes(*pair)
    return np.ascontiguousarray(x)


def _fock(rng: np.random.Generator, occupied: int, virtual: int) -> np.ndarray:
    noise = 0.01 * rng.standard_normal((occupied + virtual,) * 2)
    return np.diag(np.concatenate([-1 - rng.random(occupied), 1 + rng.random(virtual)])) + noise + noise.T


class _Integrals:
    """Blocks of two-electron integrals with all their symmetries, from random symmetric Cholesky vectors."""

    def __init__(self, rng: np.random.Generator, occupied: int, virtual: int) -> None:
        vectors = 0.05 * rng.standard_normal((8, occupied + virtual, occupied + virtual))
        self._vectors = vectors + vectors.swapaxes(1, 2)
        self._spaces = {"o": slice(occupied), "v": slice(occupied, None)}

    def chemists(self, block: str) -> np.ndarray:
        """(pq|rs)"""
        p, q, r, s = map(self._spaces.get, block)
        return np.tensordot(self._vectors[:, p, q], self._vectors[:, r, s], (0, 0))

    def antisymmetrised(self, block: str) -> np.ndarray:
        """<pq||rs>"""
        p, q, r, s = block
        direct = np.ascontiguousarray(self.chemists(p + r + q + s).transpose(0, 2, 1, 3))
        direct -= self.chemists(p + s + q + r).transpose(0, 2, 3, 1)
        return direct


def _ebcc(name: str, occupied: int, virtual: int, blocks: str) -> LibraryCall:
    from ebcc.util import Namespace

    rng = np.random.default_rng(0)
    fock, integrals = _fock(rng, occupied, virtual), _Integrals(rng, occupied, virtual)
    o, v = slice(occupied), slice(occupied, None)
    f = Namespace(oo=fock[o, o].copy(), ov=fock[o, v].copy(), vo=fock[v, o].copy(), vv=fock[v, v].copy())
    t1 = 0.02 * rng.standard_normal((occupied, virtual))
    t2 = 0.02 * rng.standard_normal((occupied, occupied, virtual, virtual))
    if name == "GCCSD":
        block, t2 = integrals.antisymmetrised, _antisymmetric(t2, (0, 1), (2, 3))
    else:
        block, t2 = integrals.chemists, np.ascontiguousarray(t2 + t2.transpose(1, 0, 3, 2))
    eris = Namespace(**{key: block(key) for key in blocks.split()})
    return LibraryCall(importlib.import_module(f"ebcc.codegen.{name}").update_amps, (f, t1, t2, eris))


def ebcc_gccsd(scale: float) -> LibraryCall:
    return _ebcc("GCCSD", *_scaled(scale, 28, 66), "oooo ooov oovv ovoo ovov ovvv vvvv")


def ebcc_rccsd(scale: float) -> LibraryCall:
    return _ebcc("RCCSD", *_scaled(scale, 14, 84), "oooo ooov oovv ovoo ovov ovvv vvvv")


def pyscf_triples(scale: float) -> LibraryCall:
    from pyscf.cc import gccsd, gccsd_t_slow

    occupied, virtual = _scaled(scale, 10, 26)
    rng = np.random.default_rng(0)
    integrals, eris = _Integrals(rng, occupied, virtual), gccsd._PhysicistsERIs()
    eris.fock = _fock(rng, occupied, virtual)
    eris.mo_energy = eris.fock.diagonal().copy()
    eris.ovvv, eris.ooov, eris.oovv = map(integrals.antisymmetrised, ("ovvv", "ooov", "oovv"))
    t1 = 0.02 * rng.standard_normal((occupied, virtual))
    t2 = _antisymmetric(0.02 * rng.standard_normal((occupied, occupied, virtual, virtual)), (0, 1), (2, 3))
    return LibraryCall(gccsd_t_slow.kernel, (SimpleNamespace(t1=t1, t2=t2), eris))


def opt_einsum_transform(scale: float) -> LibraryCall:
    """The transformation of two-electron integrals to another basis."""
    import opt_einsum

    (orbitals,), rng = _scaled(scale, 90), np.random.default_rng(0)
    c, integrals = rng.standard_normal((orbitals, orbitals)), rng.standard_normal((orbitals,) * 4)
    return LibraryCall(opt_einsum.contract, ("pi,qj,ijkl,rk,sl->pqrs", c, c, integrals, c, c))


def opt_einsum_dmrg(scale: float) -> LibraryCall:
    """One step of a two-site effective Hamiltonian, as in DMRG."""
    import opt_einsum

    (bond,), site, operator = _scaled(scale, 160), 8, 16
    rng = np.random.default_rng(0)
    left, right = rng.standard_normal((2, bond, operator, bond))
    first, second = rng.standard_normal((2, operator, operator, site, site))
    state = rng.standard_normal((bond, site, site, bond))
    contract = functools.partial(opt_einsum.contract, optimize="optimal")  # The default order has twice the arithmetic.
    return LibraryCall(contract, ("axb,xyps,yzqt,czd,bstd->apqc", left, first, second, right, state))


def _points(scale: float, count: int) -> list[np.ndarray]:
    return list(np.random.default_rng(0).standard_normal((2, *_scaled(scale, count), 3)))


def _log_density(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    from scipy.spatial.distance import cdist
    from scipy.special import logsumexp

    return logsumexp(-cdist(x, y, "sqeuclidean"), axis=1)


def scipy_logsumexp(scale: float) -> LibraryCall:
    return LibraryCall(_log_density, tuple(_points(scale, 5000)), ("scipy",))


def _mean_shift(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    from scipy.spatial.distance import cdist
    from scipy.special import softmax

    return softmax(-cdist(x, y, "sqeuclidean"), axis=1) @ y


def scipy_softmax(scale: float) -> LibraryCall:
    return LibraryCall(_mean_shift, tuple(_points(scale, 5000)), ("scipy",))


def pot_sinkhorn_log(scale: float) -> LibraryCall:
    """Eleven rounds, so that it tests for convergence twice."""
    # Or POT would import each of these that is installed, which takes many seconds.
    for backend in ("PYTORCH", "JAX", "TENSORFLOW", "CUPY"):
        os.environ.setdefault(f"POT_BACKEND_DISABLE_{backend}", "1")
    from ot.bregman import sinkhorn_log

    x, y = _points(scale, 3600)
    cost, mass = np.sum((x[:, None] - y) ** 2, axis=-1), np.full(len(x), 1 / len(x))
    solve = functools.partial(sinkhorn_log, numItermax=11, warn=False)
    return LibraryCall(solve, (mass, mass.copy(), cost, 0.5), ("scipy",), branches=True)


def pyscf_rccsd(scale: float) -> LibraryCall:
    """Its contractions go through `lib.einsum`, and it builds an intermediate as large as the largest integrals."""
    from pyscf.cc import rccsd

    occupied, virtual = _scaled(scale, 8, 76)
    rng = np.random.default_rng(0)
    integrals, eris = _Integrals(rng, occupied, virtual), rccsd._ChemistsERIs()
    eris.fock = _fock(rng, occupied, virtual)
    eris.mo_energy = eris.fock.diagonal().copy()
    for block in ("oooo", "ovoo", "ovov", "oovv", "ovvo", "ovvv", "vvvv"):
        setattr(eris, block, integrals.chemists(block))
    t1 = 0.02 * rng.standard_normal((occupied, virtual))
    t2 = 0.02 * rng.standard_normal((occupied, occupied, virtual, virtual))
    solver = SimpleNamespace(level_shift=0.0, cc2=False)
    return LibraryCall(rccsd.update_amps, (solver, t1, np.ascontiguousarray(t2 + t2.transpose(1, 0, 3, 2)), eris))


def scipy_lombscargle(scale: float) -> LibraryCall:
    from scipy.signal import lombscargle

    rng, (samples, frequencies) = np.random.default_rng(0), _scaled(scale, 4000, 4000)
    times = np.sort(rng.uniform(0, 100, samples))
    signal = np.sin(3 * times) + rng.standard_normal(samples)
    return LibraryCall(lombscargle, (times, signal, np.linspace(0.1, 10, frequencies)), branches=True)


def _cosine_transform(k: np.ndarray, x: np.ndarray) -> np.ndarray:
    from scipy.integrate import simpson

    return simpson(np.cos(k[:, None] * x) * np.exp(-x), x=x)


def scipy_simpson(scale: float) -> LibraryCall:
    count, points = _scaled(scale, 6000, 6000)
    return LibraryCall(_cosine_transform, (np.linspace(0, 9, count), np.linspace(0, 3, points) ** 2), ("scipy",))


def _perplexity(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    from scipy.spatial.distance import cdist
    from scipy.stats import entropy

    return np.exp(entropy(np.exp(-cdist(x, y, "sqeuclidean")), axis=1))


def scipy_entropy(scale: float) -> LibraryCall:
    return LibraryCall(_perplexity, tuple(_points(scale, 5000)), ("scipy",), branches=True)


def scipy_rbf(scale: float) -> LibraryCall:
    """The object holds its nodes, and measures distances with `cdist`."""
    from scipy.interpolate import Rbf

    rng, (nodes, queries) = np.random.default_rng(0), _scaled(scale, 500, 60_000)
    x, y = rng.uniform(-1, 1, (2, nodes))
    return LibraryCall(Rbf(x, y, np.sin(3 * x) * y, smooth=0.1), tuple(rng.uniform(-1, 1, (2, queries))))


CALLS: dict[str, Callable[[float], LibraryCall]] = {
    "ebcc GCCSD update_amps": ebcc_gccsd,
    "ebcc RCCSD update_amps": ebcc_rccsd,
    "pyscf gccsd_t_slow.kernel": pyscf_triples,
    "opt_einsum.contract, integrals": opt_einsum_transform,
    "opt_einsum.contract, DMRG": opt_einsum_dmrg,
    "scipy.special.logsumexp": scipy_logsumexp,
    "scipy.special.softmax": scipy_softmax,
    "ot.bregman.sinkhorn_log": pot_sinkhorn_log,
    "pyscf rccsd.update_amps": pyscf_rccsd,
    "scipy.signal.lombscargle": scipy_lombscargle,
    "scipy.integrate.simpson": scipy_simpson,
    "scipy.stats.entropy": scipy_entropy,
    "scipy.interpolate.Rbf": scipy_rbf,
}
