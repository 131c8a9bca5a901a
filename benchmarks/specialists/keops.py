"""The all-pairs programs as KeOps's lazy tensors, compiled for this processor."""

import os

# KeOps reads this as it is imported. By default it compiles for the oldest processor of the family.
os.environ["CXXFLAGS"] = "-march=native -ffast-math -fno-finite-math-only"

from pykeops.numpy import Vi, Vj


def kernel_matvec(x, y, weights):
    return (-0.5 * Vi(x).sqdist(Vj(y))).exp() @ weights


def gravity(position, mass):
    offset = Vj(position) - Vi(position)
    r2 = offset.sqnorm2() + 0.01
    return (offset * (Vj(mass[:, None]) / (r2 * r2.sqrt()))).sum(axis=1)


def nearest_centre(points, centres):
    return Vi(points).sqdist(Vj(centres)).argmin(axis=1)[:, 0]


def sinkhorn_step(x, y, g):
    cost = Vi(x).sqdist(Vj(y))
    f = -(Vj(g[:, None]) - cost).logsumexp(axis=1)
    return f[:, 0], -(Vi(f) - cost).logsumexp(axis=0)[:, 0]
