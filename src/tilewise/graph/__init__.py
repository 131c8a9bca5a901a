"""The array graph: its nodes, how front ends build it, its rewrites, and a reference evaluator."""
