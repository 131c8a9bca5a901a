"""Twelve more programs of the same four kinds, with other ranks, dtypes, axis orders and awkward extents.

They were written without regard to the compiler, to tell how general it is. So a program is never changed or replaced
because of its figure. Each `_..._inputs` turns standard normal draws into the arrays that its program would meet.
"""

import functools

import numpy as np

from benchmarks.workloads import MB, Workload, workload

VARIED: dict[str, Workload] = {}
varied = functools.partial(workload, registry=VARIED)


# All pairs of two point sets.


@varied("pairs", "float64", 16 * MB, lambda s: [(3, s(4603))], lambda position: [10.0 * position % 17.0])
def lennard_jones(position):
    """Forces in a periodic box, with a soft core and a cutoff. Coordinates are the first axis."""
    offset = position[:, :, None] - position[:, None, :]
    offset = offset - 17.0 * np.round(offset / 17.0)
    r2 = np.sum(offset**2, axis=0)
    inverse2 = 1.0 / (r2 + 0.5)
    inverse6 = inverse2**3
    strength = np.where(r2 < 36.0, 24.0 * inverse2 * inverse6 * (2.0 * inverse6 - 1.0), 0.0)
    return np.sum(strength * offset, axis=2)


def _matern_inputs(x, train, lengths, alpha):
    return [np.asfortranarray(x), np.asfortranarray(train), 2.0 + np.abs(lengths), alpha]


@varied("pairs", "float64", 16 * MB, lambda s: [(s(5003), 7), (s(4099), 7), (7,), (s(4099), 5)], _matern_inputs)
def matern_prediction(x, train, lengths, alpha):
    """The mean of a Gaussian process with five outputs. The points are in Fortran order, as a data frame has them."""
    scaled = (x / lengths)[:, None, :] - (train / lengths)[None, :, :]
    r = np.sqrt(5.0 * np.sum(scaled**2, axis=-1))
    return ((1.0 + r + r**2 / 3.0) * np.exp(-r)) @ alpha


@varied("pairs", "float32", 16 * MB, lambda s: [(13, s(2503), 3), (13, s(2039), 3)])
def chamfer_distance(predicted, scanned):
    """Between the point clouds of a batch."""
    dist2 = np.sum((predicted[:, :, None, :] - scanned[:, None, :, :]) ** 2, axis=-1)
    return np.mean(np.sqrt(np.min(dist2, axis=2)), axis=1) + np.mean(np.sqrt(np.min(dist2, axis=1)), axis=1)


# Neural networks.


@varied("network", "float32", 16 * MB, lambda s: [(2, s(2039), 3, 4, 80), (2, s(2039), 3, 80), (2, s(2039), 3, 80)])
def causal_attention(q, k, v):
    """Four query heads share each head of keys and values, and tokens come before heads."""
    position = np.arange(q.shape[1])
    scores = np.einsum("bihgd,bjhd->bhgij", q, k, optimize=True) / 80**0.5
    scores = np.where(position[:, None] >= position[None, :], scores, -np.inf)
    weights = np.exp(scores - np.max(scores, axis=-1, keepdims=True))
    weights = weights / np.sum(weights, axis=-1, keepdims=True)
    return np.einsum("bhgij,bjhd->bihgd", weights, v, optimize=True)


@varied("network", "float32", 16 * MB, lambda s: [(s(47), 40, s(57), s(59)), (240, 40), (240, 3, 3), (40, 240)])
def inverted_residual(x, expand, depthwise, project):
    """MobileNet's block, with channels before pixels and no padding."""
    rows, columns = x.shape[2] - 2, x.shape[3] - 2
    h = np.clip(np.einsum("ec,nchw->nehw", expand, x, optimize=True) / 6.0, 0.0, 6.0)
    h = sum(depthwise[:, i, j, None, None] * h[:, :, i : i + rows, j : j + columns] for i in range(3) for j in range(3))
    h = np.clip(h / 3.0, 0.0, 6.0)
    return x[:, :, 1:-1, 1:-1] + np.einsum("ce,nehw->nchw", project, h, optimize=True) / 15.0


@varied("network", "float64", 16 * MB, lambda s: [(s(67), s(61), 3), (s(67), s(61), 100), (25, 100), (100, 100)])
def message_passing(position, features, w1, w2):
    """SchNet's convolution over a batch of molecules: a small network makes a filter from each distance."""
    distance = np.sqrt(np.sum((position[:, :, None, :] - position[:, None, :, :]) ** 2, axis=-1))
    centres = 0.25 * np.arange(25, dtype=np.float64)
    basis = np.exp(-4.0 * (distance[..., None] - centres) ** 2)
    filters = np.log(0.5 + 0.5 * np.exp(basis @ w1)) @ w2
    cutoff = np.where(distance < 5.0, 0.5 + 0.5 * np.cos(np.pi * distance / 5.0), 0.0)
    return np.sum(filters * cutoff[..., None] * features[:, None, :, :], axis=2)


# Forests of contractions, from quantum chemistry, tensor networks and fluid dynamics.


def _fock_inputs(b, orbitals):
    return [b.T, np.asfortranarray(orbitals)]


@varied("forest", "float64", 16 * MB, lambda s: [(s(701), s(293), s(293)), (s(293), s(77))], _fock_inputs)
def df_fock(b, orbitals):
    """Coulomb less exchange, from density-fitted integrals in Fortran order."""
    density = orbitals @ orbitals.T
    coulomb = np.einsum("mnQ,Q->mn", b, np.einsum("lsQ,ls->Q", b, density, optimize=True), optimize=True)
    half = np.einsum("mlQ,li->miQ", b, orbitals, optimize=True)
    return 2.0 * coulomb - np.einsum("miQ,niQ->mn", half, half, optimize=True)


def _corner_inputs(*parts):
    return [real + 1j * imaginary for real, imaginary in parts]


@varied(
    "forest",
    "float64",
    32 * MB,
    lambda s: [(2, s(117), s(117)), (2, s(117), 5, 5, s(117)), (2, s(117), 5, 5, s(117)), (2, 2, 5, 5, 5, 5)],
    _corner_inputs,
)
def peps_corner(corner, top, left, site):
    """The enlarged corner of a corner transfer matrix step, in complex128."""
    x = np.einsum("ab,buUc->auUc", corner, top, optimize=True)
    x = np.einsum("elLa,auUc->elLuUc", left, x, optimize=True)
    x = np.einsum("elLuUc,puldr->eLUcpdr", x, site, optimize=True)
    return np.einsum("eLUcpdr,pULDR->edDcrR", x, np.conj(site), optimize=True)


@varied("forest", "float32", 16 * MB, lambda s: [(s(20011), 9, 9, 9), (3, s(20011), 9, 9, 9), (9, 9)])
def spectral_laplacian(u, metric, derivative):
    """The stiffness operator on spectral elements of order 8, one direction at a time."""
    ur = metric[0] * np.einsum("il,eljk->eijk", derivative, u, optimize=True)
    us = metric[1] * np.einsum("jl,eilk->eijk", derivative, u, optimize=True)
    ut = metric[2] * np.einsum("kl,eijl->eijk", derivative, u, optimize=True)
    return (
        np.einsum("li,eljk->eijk", derivative, ur, optimize=True)
        + np.einsum("lj,eilk->eijk", derivative, us, optimize=True)
        + np.einsum("lk,eijl->eijk", derivative, ut, optimize=True)
    )


# One pass over large arrays.


def _weather_inputs(temperature, humidity, surface, sigma):
    levels = np.linspace(0.3, 1.0, sigma.size, dtype=sigma.dtype)
    return [275.0 + 8.0 * temperature, 0.55 + 0.4 * np.tanh(humidity), 1000.0 + 10.0 * surface, levels]


@varied(
    "stream",
    "float32",
    16 * MB,
    lambda s: [(11, 37, s(181), s(359))] * 2 + [(11, s(181), s(359)), (37,)],
    _weather_inputs,
)
def potential_temperature(temperature, humidity, surface_pressure, sigma):
    """The equivalent one, by Bolton's formulas, over time, level, latitude and longitude."""
    pressure = sigma[:, None, None] * surface_pressure[:, None, :, :]
    vapour = humidity * 6.112 * np.exp(17.67 * (temperature - 273.15) / (temperature - 29.65))
    mixing = 0.622 * vapour / (pressure - vapour)
    condensation = 55.0 + 1.0 / (1.0 / (temperature - 55.0) - np.log(humidity) / 2840.0)
    dry = temperature * (1000.0 / pressure) ** (0.2854 * (1.0 - 0.28 * mixing))
    return dry * np.exp((3376.0 / condensation - 2.54) * mixing * (1.0 + 0.81 * mixing))


@varied("stream", "float64", 16 * MB, lambda s: [(3, s(211), s(197), s(203))], lambda velocity: [velocity.T])
def q_criterion(velocity):
    """Where rotation exceeds strain, by central differences of velocity[x, y, z, component] in Fortran order."""
    dx = (velocity[2:, 1:-1, 1:-1] - velocity[:-2, 1:-1, 1:-1]) / 0.2
    dy = (velocity[1:-1, 2:, 1:-1] - velocity[1:-1, :-2, 1:-1]) / 0.2
    dz = (velocity[1:-1, 1:-1, 2:] - velocity[1:-1, 1:-1, :-2]) / 0.2
    stretch = dx[..., 0] ** 2 + dy[..., 1] ** 2 + dz[..., 2] ** 2
    return -0.5 * stretch - (dy[..., 0] * dx[..., 1] + dz[..., 0] * dx[..., 2] + dz[..., 1] * dy[..., 2])


def _frame_inputs(frames, dark, flat):
    return [(2000.0 + 45.0 * frames).astype(np.int16), 100.0 + 3.0 * dark, 1.0 + 0.02 * flat]


@varied("stream", "float32", 16 * MB, lambda s: [(23, s(1499), s(2003))] + [(s(1499), s(2003))] * 2, _frame_inputs)
def stacked_frames(frames, dark, flat):
    """Calibrate a camera's int16 exposures, and average them with less weight on outliers."""
    light = (frames - dark) / flat
    deviation = light - np.mean(light, axis=0)
    weights = 1.0 / (1.0 + deviation**2 / np.mean(deviation**2, axis=0))
    return np.sum(weights * light, axis=0) / np.sum(weights, axis=0)
