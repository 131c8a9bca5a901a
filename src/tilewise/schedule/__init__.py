"""From a graph, a budget and a target to a plan."""
