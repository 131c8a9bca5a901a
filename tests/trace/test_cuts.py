"""A long loop is cut into pieces that share their code, and nothing else is."""

import numpy as np
import pytest

import tilewise as tw
from tests.trace.agreement import agree, sample
from tilewise.trace.recorder import current_tracer


def smooth(u, steps):
    for _ in range(steps):
        u[1:-1] = 0.5 * (u[2:] + u[:-2])
    return u


def test_a_loop_of_any_length_has_a_bounded_tape_and_compiles_a_bounded_amount(programs):
    longest = 0

    def watched(u, steps):
        nonlocal longest
        for _ in range(steps):
            smooth(u, 1)
            longest = max(longest, len(getattr(current_tracer(), "tape", ())))

    agree(watched, sample(301), 3000, rtol=0, strict=True)
    assert (len(programs) <= 3, longest < 2000) == (True, True)


@pytest.mark.parametrize("options", [{"strict": True}, {"min_work": 10**6}])
def test_pieces_that_share_a_script_have_their_own_arrays_and_scalars(options):
    def wave(u, bins):
        new, total, first = u.copy(), u * 0, u * 2
        for step in range(301):
            old = u.copy()
            new[1:-1] = 0.5 * (u[2:] + u[:-2])
            new[0], new[-1] = step % 5, new[-2]
            u[1:] -= 0.25 * old[:-1]
            bins[[1, 1, 0]] += u[3]
            total = total + new
            u, new = new, u
        return u, total, first, old

    agree(wave, sample(67), np.zeros(100), rtol=0, **options)


def test_changing_scalars_and_slices_do_not_make_the_pieces_differ(reference, programs):
    def integrate(x, forcing):
        energies = []
        for step, force in enumerate(forcing):
            x = x * 0.5 + force * step
            energies.append(x.max())
        return x, energies

    agree(integrate, sample(33), sample((1000, 33)), rtol=0, strict=True)
    assert len(programs) <= 5


def test_what_is_too_large_to_store_stays_lazy_across_the_cuts(reference):
    def iterate(x):
        pairs, u = abs(x[:, None] - x), x
        for _ in range(300):
            scaled = pairs + u
            u = scaled.min(axis=1) % 7
        return u

    agree(iterate, sample(200), strict=True, memory="200kB")
    assert _pieces(iterate, tw.spec(200), memory="200kB") > 4


def test_a_loop_whose_state_does_not_fit_is_not_cut(reference):
    def accumulate(x):
        pairs = x[:, None] - x
        for _ in range(400):
            pairs = pairs + x
            largest = pairs.max()
        return largest

    assert _pieces(accumulate, tw.spec(2000), memory="1MB") == 0


def test_a_long_program_that_does_not_repeat_is_not_cut(reference):
    def terms(x):
        rng, total = np.random.default_rng(0), 0
        for _ in range(600):
            left, right = ("".join(rng.permutation([*letters])) for letters in ("abij", "ijcd"))
            total = total + np.einsum(f"{left},{right}->abcd", x, x)
        return total

    assert _pieces(terms, tw.spec((3, 3, 3, 3))) == 0


def _pieces(function, *arguments, **options):
    """How many programs have been planned by the time that the body ends."""

    def body(*arguments):
        function(*arguments)
        raise StopIteration(current_tracer().evaluator.pieces)

    with pytest.raises(StopIteration) as ended:
        tw.jit(body, **options).explain(*arguments)
    return ended.value.value


def test_an_executable_keeps_the_pieces_of_a_loop(programs):
    compiled = tw.jit(smooth).compile(tw.spec(301), 1000)
    ours, theirs = sample(301), sample(301)
    assert compiled(ours, 1000) is ours
    assert (ours.tolist(), len(programs) <= 3) == (smooth(theirs, 1000).tolist(), True)
