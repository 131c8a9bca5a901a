"""Loops are split so that padded, rolled, joined and stacked arrays are read without tests of position."""

import numpy as np
import pytest

from support import assert_exact, integers, kernels_of, plan_of, steps_of
from tilewise.loops.kernel import invocation
from tilewise.schedule.plan import Compute


def splits(function, *arrays):
    return [kernel.splits for kernel in kernels_of(function, *arrays)]


def sides(function, *arrays):
    return {answer.side for each in splits(function, *arrays) for case in each.interiors for answer in case}


def periodic(u):
    return np.roll(u, 1, 0) + np.roll(u, -1, 0) + np.roll(u, 2, 1) + np.roll(u, -2, 1) - 4 * u


@pytest.mark.usefixtures("each_width")
@pytest.mark.parametrize("columns", [64, 65, 127, 523])
def test_positions_may_lie_before_within_or_after_a_piece(columns):
    u = integers(29, columns, dtype="float32")
    assert sides(periodic, u) == {-1, 0, 1}
    assert_exact(periodic, u)


@pytest.mark.usefixtures("each_width")
@pytest.mark.parametrize("step", [-1, 2, 3, 4])
def test_lanes_that_are_some_steps_apart(step):
    def strided(u):
        return np.pad(u, 5)[:, ::step] * 2

    u = integers(150, 401)
    assert 0 in sides(strided, u)
    assert_exact(strided, u)


def test_halves_of_little_work_and_short_rows_have_no_interior():
    assert not sides(lambda u: np.roll(u, 100, 1) * 2, integers(30, 200))
    assert not sides(lambda u: np.pad(u, ((1, 1), (0, 0)))[:, ::-1] * 2, integers(30, 5)[:, :3].T.copy())


@pytest.mark.usefixtures("each_width")
def test_the_first_of_tied_maxima_wins_whether_it_is_on_the_rim_or_inside():
    def peaks(u):
        return (np.roll(u, 3, 1) * 2).argmax(1)

    u = np.tril(np.ones((200, 200)))[:, ::-1].copy()
    assert sides(peaks, u)
    assert_exact(peaks, u)
    assert_exact(peaks, 1 - u)


@pytest.mark.usefixtures("each_width")
@pytest.mark.parametrize("channels", [(3,), (9,), (2, 3)])
@pytest.mark.parametrize("mode", ["constant", "edge", "reflect"])
def test_the_channels_of_a_padded_image_share_a_loop_with_its_columns(channels, mode):
    def blurred(image):
        p = np.pad(image, [(2, 2), (2, 2)] + [(0, 0)] * len(channels), mode=mode)
        return p[4:, 2:-2] + p[:-4, 2:-2] + p[2:-2, 4:] + p[2:-2, :-4] + image

    image = integers(31, 101, *channels, dtype="float32")
    plan = plan_of(blurred, image)
    kernel = invocation(steps_of(plan, Compute)[-1], plan.target).kernel
    assert (kernel.kept, kernel.addresses[-1].step, bool(kernel.splits.interiors)) == (2, 1, True)
    assert_exact(blurred, image)
    assert_exact(lambda image: np.sum(image * blurred(image)), image)
    assert_exact(lambda image: blurred(image)[:, ::-1].argmax(), image)


@pytest.mark.usefixtures("each_width")
@pytest.mark.parametrize("reducer", [np.sum, np.max, np.argmin])
def test_a_reduction_over_a_stack_is_written_out(reducer):
    def best_shift(a, b):
        return reducer(np.stack([np.abs(a - np.roll(b, shift, 1)) for shift in range(13)]), 0)

    a, b = integers(29, 203), integers(29, 203, seed=1)
    assert len(splits(best_shift, a, b)[0].terms) == 13
    assert_exact(best_shift, a, b)


@pytest.mark.usefixtures("each_width")
@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("memory", ["100kB", "1GB"])
def test_each_block_of_a_joined_array_has_a_loop_of_its_own(step, memory):
    def wavelet(u):
        rows = u[::2] + u[1::2], u[::2] - u[1::2]
        return (
            np.block([[r[:, ::2] + r[:, 1::2], r[:, ::2] - r[:, 1::2], r[:, :150]] for r in rows])[::step, ::step] * 2
        )

    u = integers(202, 606, dtype="float32")
    last = splits(wavelet, u)[-1]
    assert (len(last.interiors), len(last.branches)) == (3, 2)
    assert_exact(wavelet, u, memory=memory)
    assert_exact(lambda u: wavelet(u).argmax(1), u, memory=memory)


def test_a_rim_that_every_sum_crosses_leaves_no_interior():
    assert not sides(lambda u: np.sum(u * np.roll(u, 1, 0), 0), integers(100, 200))
    assert sides(lambda u: np.sum(u * np.roll(u, 1, 1), 0), integers(100, 200))


def test_a_sum_in_several_blocks():
    def energy(u):
        return np.sum(u * np.roll(u, 1) + u * np.roll(u, -9))

    u = integers(50_021)
    assert sides(energy, u)
    assert_exact(energy, u, threads=1)
