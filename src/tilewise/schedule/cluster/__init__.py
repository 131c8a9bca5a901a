"""Plans for a cluster: the same plan, with its outer tile loops cut into shards that workers run.

`cost` has the search choose tiles that cut well, by the rule in `grid`. `stages` finds what each shard of a plan reads
and writes, `tasks` joins the shards into a graph of tasks, and `subplans` gives the plan that one task compiles.
Nothing here knows of Dask.
"""
