"""What `explain` tells a user, as numbers, text and HTML; and the warning on heavy recomputation."""

import inspect
import pickle
import re
import warnings
from xml.etree import ElementTree

import numpy as np
import pytest

import tilewise as tw
from benchmarks.workloads import attention, triples
from tilewise.schedule import report as report_module
from tilewise.schedule.report import Break, Report
from tilewise.schedule.work_warning import RecomputeWarning

MARKUP = '<script>alert("&")</script>'


def explain(function, *shapes, memory="16MB"):
    specs = [tw.spec(shape, "float64") for shape in shapes]
    return tw.jit(function, memory=memory, threads=2, min_work=0).explain(*specs)


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(number for number, line in enumerate(lines) if text in line)


def row_sums(x, y):
    difference = x[:, None] - y
    kernel = np.exp(difference)
    return np.sum(kernel, axis=1)


def with_a_break(x):
    gram = np.exp(x) @ x.T
    values = np.linalg.cholesky(gram)
    return np.sum(values * values, axis=0)


def squared_kernel(x, y):
    kernel = np.tanh(x @ y.T)
    return np.max(kernel @ kernel, axis=0)


def test_numpys_memory_is_that_of_the_temporaries_that_are_live_together():
    report = explain(row_sums, (100_000,), (50_000,))
    assert report.numpy_bytes == 2 * 8 * 100_000 * 50_000
    assert report.result_bytes == 8 * 100_000
    assert report.peak_bytes <= 16_000_000
    assert "of the budget of 16 MB. NumPy would need about 80 GB" in str(report)


def test_results_are_not_scratch_for_numpy_either():
    assert explain(lambda x: np.exp(x).T, (1000, 1000)).numpy_bytes == 0


def test_a_matrix_product_counts_two_flops_for_each_term():
    report = explain(lambda a, b: a @ b, (300, 200), (200, 100))
    assert report.flops == pytest.approx(2 * 300 * 200 * 100, rel=0.02)
    assert report.recompute == pytest.approx(1, rel=0.02)


def test_the_figures_of_several_plans_add_up_and_the_peak_includes_what_is_held():
    single = explain(row_sums, (3000,), (2000,))
    double = Report(single.plans * 2, [], held_bytes=1000, budget_bytes=17_000_000)
    assert (double.flops, double.recompute) == (2 * single.flops, single.recompute)
    assert (double.peak_bytes, double.result_bytes) == (single.peak_bytes + 1000, single.result_bytes)
    assert "Plan 2 of 2" in str(double)
    assert "the budget of 17 MB" in str(double)


def test_making_a_report_and_reading_its_peak_count_no_work(monkeypatch):
    plans = explain(row_sums, (3000,), (2000,)).plans
    monkeypatch.delattr(report_module, "count_work")
    assert Report(plans, []).peak_bytes == plans[0].peak_bytes


def test_fused_lines_are_shown_with_their_source_and_one_value():
    text = str(explain(row_sums, (30_000,), (20_000,)))
    fused = [
        re.search(rf"test_report.py:{line_of(row_sums, source)} +(v\d+).* {re.escape(source)}", text)
        for source in ("difference = x[:, None] - y", "kernel = np.exp(difference)")
    ]
    assert fused[0][1] == fused[1][1]


def test_the_text_has_the_loops_with_their_tiles_and_each_values_storage_and_roles():
    report = explain(attention, *[(8, 4096, 64)] * 3)
    text = str(report)
    assert repr(report) == text
    assert re.search(r"for v\d+\.i\d in [\d,]+ tiles of [\d,]+, on 2 threads", text)
    assert re.search(r"float64\[8, 4096, .*tiles of .*local on v", text)
    assert len(text.splitlines()) < 60


def test_the_steps_of_an_orbit_are_summarised():
    o, v = 10, 44
    text = str(explain(triples, (o, o, v, v), (o, v, v, v), (o, o, o, v), (o,), (v,), memory="64MB"))
    assert "in the later tiles of" in text
    assert re.search(r"matrix product .*, for \d+ tiles", text)
    assert len(text.splitlines()) < 90


def test_a_long_program_gets_a_short_report_that_says_what_it_left_out():
    def chain(x, y):
        for _ in range(100):
            x = x @ y
        return x

    report = explain(chain, (40, 40), (40, 40))
    assert len(str(report).splitlines()) < 70
    assert re.search(r"and \d+ cheaper values", str(report))
    assert len(report._repr_html_()) < 50_000


def test_many_plans_and_breaks_are_cut_short():
    plans = explain(row_sums, (300,), (200,)).plans * 100
    text = str(Report(plans, [Break("a.py", line, "a reason") for line in range(100)]))
    assert "96 quicker plans" in text
    assert "80 more, in `.breaks`" in text


def test_a_break_is_shown_with_its_line_and_reason():
    report = explain(with_a_break, (300, 200))
    (found,) = report.breaks
    assert found.line == line_of(with_a_break, "cholesky")
    assert re.search(rf"test_report.py:{found.line} +{re.escape(found.reason)}", str(report))


def test_the_report_says_where_it_stopped():
    report = explain(lambda x: x + 1 if np.sum(x) > 0 else x, (1000,))
    assert report.stopped in str(report)
    assert report.stopped in "".join(ElementTree.fromstring(report._repr_html_()).itertext())


def test_a_report_without_plans_or_without_work_can_be_read():
    for report in (Report([], []), explain(lambda x: x.T.copy(), (30, 20)), explain(lambda x: x + 1, (0, 3))):
        assert (report.flops, report.recompute) == (0, 1.0)
        assert "Scratch" in str(report)
        ElementTree.fromstring(report._repr_html_())


def test_the_html_has_two_pictures_and_needs_nothing_from_outside():
    page = explain(attention, *[(8, 4096, 64)] * 3)._repr_html_()
    elements = list(ElementTree.fromstring(page).iter())
    assert sum(element.tag == "svg" for element in elements) == 2
    assert {element.tag for element in elements} <= {"div", "table", "tr", "th", "td", "svg", "path", "rect", "text"}
    assert not re.search(r"href|src=|url\(|http", page)


def test_a_users_text_stays_text_in_the_html(tmp_path):
    path, scope = tmp_path / "a&b.py", {}
    path.write_text(f"def f(x):\n    return x * x + x  # {MARKUP}\n")
    exec(compile(path.read_text(), path, "exec"), scope)
    report = Report(explain(scope["f"], (1237,)).plans, [Break("<i>.py", 1, f"reason {MARKUP}")], f"stop {MARKUP}")
    root = ElementTree.fromstring(report._repr_html_())
    assert not {"script", "i"} & {element.tag for element in root.iter()}
    for text in ("a&b.py:2", f"# {MARKUP}", "<i>.py:1", f"reason {MARKUP}", f"stop {MARKUP}"):
        assert text in "".join(root.itertext())


def test_heavy_recomputation_warns_at_the_users_line_with_a_budget_that_avoids_it():
    with pytest.warns(RecomputeWarning) as caught:
        report = explain(squared_kernel, (600, 600), (600, 600), memory="200kB")
    (warning,) = caught
    assert report.recompute > 4
    assert re.search(r"float64\[600, 600\] .* [\d.]+ times", str(report))
    assert (warning.filename, warning.lineno) == (__file__, line_of(squared_kernel, "x @ y.T"))
    assert pickle.loads(pickle.dumps(warning.message)).better_bytes == warning.message.better_bytes < 100_000_000
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        budget = re.search('memory="(.*)"', str(warning.message))[1]
        better = explain(squared_kernel, (600, 600), (600, 600), memory=budget)
    assert better.recompute <= 4
