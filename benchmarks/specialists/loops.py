"""The all-pairs and streaming programs as parallel Numba loops.

Every innermost loop counts from 0 over contiguous arrays, which is what LLVM vectorises. Large results come from
NumPy, which asks for huge pages where Numba does not.
"""

import functools

import numpy as np
from numba import get_num_threads, prange
from numba.np.unsafe.ndarray import to_fixed_tuple

from benchmarks.specialists.kernels import exp32, exp64, f32, greatest, lesser, log1p64, log32, parallel, serial, sin64

_POINTS = 192
_UNROLLED = 8
_PIXELS = 256


def _by_coordinate(points):
    return np.ascontiguousarray(np.swapaxes(points, -1, -2))


@serial
def _dist2(point, xs, ys, zs, j):
    dx, dy, dz = point[0] - xs[j], point[1] - ys[j], point[2] - zs[j]
    return dx * dx + dy * dy + dz * dz


def kernel_matvec(x, y, weights):
    return _kernel_matvec(x, *_by_coordinate(y), weights)


@parallel
def _kernel_matvec(x, xs, ys, zs, weights):
    result = np.empty(len(x), f32)
    for i in prange(len(x)):
        point, total = (x[i, 0], x[i, 1], x[i, 2]), f32(0)
        for j in range(len(weights)):
            total += exp32(f32(-0.5) * _dist2(point, xs, ys, zs, j)) * weights[j]
        result[i] = total
    return result


def gravity(position, mass):
    return _gravity(_by_coordinate(position), mass, get_num_threads()).sum(axis=0).T


@parallel
def _gravity(position, mass, threads):
    """Each pair is met once. Threads take turns at the rows of the triangle, and each has its own sums."""
    sums = np.zeros((threads, 3, len(mass)))
    for thread in prange(threads):
        for i in range(thread, len(mass), threads):
            _attract(position, mass, i, sums[thread])
    return sums


@serial
def _attract(position, mass, i, sums):
    x, y, z, own_mass = position[0, i], position[1, i], position[2, i], mass[i]
    ax = ay = az = 0.0
    for j in range(i):
        dx, dy, dz = position[0, j] - x, position[1, j] - y, position[2, j] - z
        r2 = dx * dx + dy * dy + dz * dz + 0.01
        inverse3 = 1.0 / (r2 * np.sqrt(r2))
        pull, push = mass[j] * inverse3, own_mass * inverse3
        ax, ay, az = ax + pull * dx, ay + pull * dy, az + pull * dz
        sums[0, j] -= push * dx
        sums[1, j] -= push * dy
        sums[2, j] -= push * dz
    sums[0, i] += ax
    sums[1, i] += ay
    sums[2, i] += az


def lennard_jones(position):
    return _lennard_jones(position, get_num_threads()).sum(axis=0)


@parallel
def _lennard_jones(position, threads):
    sums = np.zeros((threads, 3, position.shape[1]))
    for thread in prange(threads):
        for i in range(thread, position.shape[1], threads):
            _repel(position, i, sums[thread])
    return sums


@serial
def _nearest_image(offset):
    return offset - 17.0 * np.rint(offset / 17.0)


@serial
def _repel(position, i, sums):
    x, y, z = position[0, i], position[1, i], position[2, i]
    fx = fy = fz = 0.0
    for j in range(i):
        dx = _nearest_image(x - position[0, j])
        dy = _nearest_image(y - position[1, j])
        dz = _nearest_image(z - position[2, j])
        r2 = dx * dx + dy * dy + dz * dz
        inverse2 = 1.0 / (r2 + 0.5)
        inverse6 = inverse2 * inverse2 * inverse2
        strength = inverse2 * inverse6 * (48.0 * inverse6 - 24.0) if r2 < 36.0 else 0.0
        fx, fy, fz = fx + strength * dx, fy + strength * dy, fz + strength * dz
        sums[0, j] -= strength * dx
        sums[1, j] -= strength * dy
        sums[2, j] -= strength * dz
    sums[0, i] += fx
    sums[1, i] += fy
    sums[2, i] += fz


def nearest_centre(points, centres):
    return _nearest_centre(points, np.pad(centres, [(0, 0), (0, -centres.shape[1] % _UNROLLED)]))


@parallel
def _nearest_centre(points, centres):
    result = np.empty(len(points), np.int64)
    for n in prange(-(-len(points) // _POINTS)):
        _search(points[n * _POINTS : (n + 1) * _POINTS], centres, result[n * _POINTS : (n + 1) * _POINTS])
    return result


@serial
def _search(points, centres, result):
    """The lanes of a vector hold different points, and a few coordinates of one centre stay in registers."""
    count = len(points)
    block, dist2 = np.zeros((centres.shape[1], _POINTS), f32), np.zeros(_POINTS, f32)
    for i in range(count):
        for d in range(points.shape[1]):
            block[d, i] = points[i, d]
    least, nearest = np.full(_POINTS, np.finfo(f32).max, f32), np.zeros(_POINTS, np.int32)
    for j in range(len(centres)):
        for start in range(0, len(block), _UNROLLED):
            rows, centre = block[start:], to_fixed_tuple(centres[j, start:], _UNROLLED)
            for i in range(_POINTS):
                total = dist2[i]
                for d in range(_UNROLLED):
                    total += (rows[d, i] - centre[d]) ** 2
                dist2[i] = total
        for i in range(_POINTS):
            nearest[i] += (np.int32(j) - nearest[i]) * (dist2[i] < least[i])
            least[i], dist2[i] = lesser(least[i], dist2[i]), 0
    for i in range(count):
        result[i] = nearest[i]


def sinkhorn_step(x, y, g):
    f = _soft_min(x, *_by_coordinate(y), g)
    return f, _soft_min(y, *_by_coordinate(x), f)


@parallel
def _soft_min(x, xs, ys, zs, potential):
    result = np.empty(len(x), f32)
    for i in prange(len(x)):
        point, row = (x[i, 0], x[i, 1], x[i, 2]), np.empty(len(potential), f32)
        for j in range(len(row)):
            row[j] = potential[j] - _dist2(point, xs, ys, zs, j)
        top, total = greatest(row), f32(0)
        for j in range(len(row)):
            total += exp32(row[j] - top)
        result[i] = -(top + np.log(total))
    return result


def matern_prediction(x, train, lengths, alpha):
    kernel = _matern_prediction_in(len(lengths))
    return kernel(np.ascontiguousarray(x / lengths), _by_coordinate(train / lengths), _by_coordinate(alpha))


@functools.cache
def _matern_prediction_in(dimensions):
    @serial
    def predict(point, train, alpha, result):
        r = np.empty(train.shape[1])
        for j in range(len(r)):
            dist2 = 0.0
            for d in range(dimensions):
                dist2 += (point[d] - train[d, j]) ** 2
            r[j] = np.sqrt(5.0 * dist2)
        for j in range(len(r)):
            r[j] = (1.0 + r[j] + r[j] * r[j] / 3.0) * exp64(-r[j])
        for output in range(len(alpha)):
            total = 0.0
            for j in range(len(r)):
                total += r[j] * alpha[output, j]
            result[output] = total

    @parallel
    def predict_all(x, train, alpha):
        result = np.empty((len(x), len(alpha)))
        for i in prange(len(x)):
            predict(x[i], train, alpha, result[i])
        return result

    return predict_all


def chamfer_distance(predicted, scanned):
    forward, backward = _least_distances(predicted, _by_coordinate(scanned), get_num_threads())
    return np.sqrt(forward).mean(axis=1) + np.sqrt(backward.min(axis=0)).mean(axis=1)


@parallel
def _least_distances(predicted, scanned, threads):
    clouds, points, _ = predicted.shape
    forward = np.empty((clouds, points), f32)
    backward = np.full((threads, clouds, scanned.shape[2]), np.finfo(f32).max, f32)
    for thread in prange(threads):
        for n in range(clouds):
            xs, ys, zs, nearest = scanned[n, 0], scanned[n, 1], scanned[n, 2], backward[thread, n]
            for i in range(thread * points // threads, (thread + 1) * points // threads):
                point = predicted[n, i, 0], predicted[n, i, 1], predicted[n, i, 2]
                forward[n, i] = _least_distance(point, xs, ys, zs, nearest)
    return forward, backward


@serial
def _least_distance(point, xs, ys, zs, nearest):
    least = _dist2(point, xs, ys, zs, 0)
    for j in range(len(xs)):
        dist2 = _dist2(point, xs, ys, zs, j)
        least, nearest[j] = lesser(least, dist2), lesser(nearest[j], dist2)
    return least


def damped_wave(x, t, phase):
    return _damped_wave(x, t, phase, np.empty_like(x))


@parallel
def _damped_wave(x, t, phase, result):
    for i in prange(len(x)):
        envelope = exp64(-0.1 * t[i] * t[i]) / np.sqrt(1.0 + x[i] * x[i])
        wave, tail = envelope * sin64(3.0 * x[i] - t[i] + phase[i]), log1p64(envelope)
        result[i] = wave if x[i] > 0 else tail
    return result


def diffusion(field, coefficient):
    rows, columns, depth = field.shape
    result = np.empty((rows - 4, columns - 4, depth))
    _diffusion(*(x.reshape(len(x), -1) for x in (field, coefficient, result)), depth, get_num_threads())
    return result


@serial
def _laplacian(above, row, below, depth, result):
    """Of the inner columns of one row, in which a column is `depth` elements."""
    up, down, middle, right = above[depth:], below[depth:], row[depth:], row[2 * depth :]
    for j in range(len(result)):
        result[j] = down[j] + up[j] + right[j] + row[j] - 4.0 * middle[j]


@parallel
def _diffusion(field, coefficient, result, depth, threads):
    """Each thread keeps the last three rows of the first Laplacian."""
    for thread in prange(threads):
        start, stop = thread * len(result) // threads, (thread + 1) * len(result) // threads
        ring = np.empty((3, field.shape[1] - 2 * depth))
        for i in range(start, stop + 2):
            _laplacian(field[i], field[i + 1], field[i + 2], depth, ring[i % 3])
            if i >= start + 2:
                rows = ring[(i - 2) % 3], ring[(i - 1) % 3], ring[i % 3]
                _step(field[i, 2 * depth :], coefficient[i, 2 * depth :], *rows, depth, result[i - 2])


@serial
def _step(field, coefficient, above, row, below, depth, result):
    up, down, middle, right = above[depth:], below[depth:], row[depth:], row[2 * depth :]
    for j in range(len(result)):
        result[j] = field[j] - coefficient[j] * (down[j] + up[j] + right[j] + row[j] - 4.0 * middle[j])


def potential_temperature(temperature, humidity, surface_pressure, sigma):
    result = np.empty_like(temperature)
    levels = (x.reshape(len(x) * len(sigma), -1) for x in (temperature, humidity, result))
    _potential_temperature(*levels, surface_pressure.reshape(len(surface_pressure), -1), sigma)
    return result


@parallel
def _potential_temperature(temperature, humidity, result, surface_pressure, sigma):
    for n in prange(len(result)):
        _one_level(temperature[n], humidity[n], surface_pressure[n // len(sigma)], sigma[n % len(sigma)], result[n])


@serial
def _one_level(temperature, humidity, surface_pressure, sigma, result):
    for j in range(len(result)):
        t, pressure = temperature[j], sigma * surface_pressure[j]
        vapour = humidity[j] * f32(6.112) * exp32(f32(17.67) * (t - f32(273.15)) / (t - f32(29.65)))
        mixing = f32(0.622) * vapour / (pressure - vapour)
        condensation = f32(55) + f32(1) / (f32(1) / (t - f32(55)) - log32(humidity[j]) / f32(2840))
        dry = log32(f32(1000) / pressure) * f32(0.2854) * (f32(1) - f32(0.28) * mixing)
        moist = (f32(3376) / condensation - f32(2.54)) * mixing * (f32(1) + f32(0.81) * mixing)
        result[j] = t * exp32(dry + moist)


def q_criterion(velocity):
    u, v, w = velocity.T
    return _q_criterion(u, v, w, np.empty([extent - 2 for extent in u.shape])).T


@parallel
def _q_criterion(u, v, w, result):
    for z in prange(len(result)):
        _one_plane(u[z : z + 3], v[z : z + 3], w[z : z + 3], result[z])
    return result


@serial
def _one_plane(u, v, w, result):
    for y in range(result.shape[0]):
        for x in range(result.shape[1]):
            (ux, uy, uz), (vx, vy, vz), (wx, wy, wz) = _slopes(u, y, x), _slopes(v, y, x), _slopes(w, y, x)
            result[y, x] = -0.5 * (ux * ux + vy * vy + wz * wz) - (uy * vx + uz * wx + vz * wy)


@serial
def _slopes(u, y, x):
    return (
        (u[1, y + 1, x + 2] - u[1, y + 1, x]) / 0.2,
        (u[1, y + 2, x + 1] - u[1, y, x + 1]) / 0.2,
        (u[2, y + 1, x + 1] - u[0, y + 1, x + 1]) / 0.2,
    )


def stacked_frames(frames, dark, flat):
    result = np.empty_like(dark)
    _stacked_frames(frames.reshape(len(frames), -1), dark.ravel(), flat.ravel(), result.ravel())
    return result


@parallel
def _stacked_frames(frames, dark, flat, result):
    for n in prange(-(-len(result) // _PIXELS)):
        pixels = slice(n * _PIXELS, (n + 1) * _PIXELS)
        _stack(frames, n * _PIXELS, dark[pixels], flat[pixels], result[pixels])


@serial
def _stack(frames, start, dark, flat, result):
    count, pixels = len(frames), len(result)
    light, gain = np.empty((count, pixels), f32), f32(1) / flat
    mean, variance = np.zeros(pixels, f32), np.zeros(pixels, f32)
    total, weights = np.zeros(pixels, f32), np.zeros(pixels, f32)
    for n in range(count):
        frame = frames[n, start:]
        for j in range(pixels):
            light[n, j] = (f32(frame[j]) - dark[j]) * gain[j]
            mean[j] += light[n, j] / f32(count)
    for n in range(count):
        for j in range(pixels):
            variance[j] += (light[n, j] - mean[j]) ** 2 / f32(count)
    for n in range(count):
        for j in range(pixels):
            weight = variance[j] / (variance[j] + (light[n, j] - mean[j]) ** 2)
            total[j] += weight * light[n, j]
            weights[j] += weight
    for j in range(pixels):
        result[j] = total[j] / weights[j]
