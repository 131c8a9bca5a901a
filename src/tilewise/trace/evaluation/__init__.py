"""Decide what a call puts in memory and when, and do it within the budget.

evaluator    the way in: what to compute, what stays lazy, and what is forgotten
snapshots    pending work that reads memory which is about to change
writeback    writes that go straight into memory, as the `stages` of a `script`
windows      small parts of a feed, as feeds of their own
cuts         where a long loop is cut, and `reruns` of its pieces' scripts
sorts        which sorts compile
capacity     what is too large to compile
"""
