"""Run programs on a Dask cluster. Scheduling, transport and retries are Dask's.

`cluster` describes the workers, `program` hands Dask the tasks of a plan, `worker` has what those tasks run, and
`arrays` and `calls` take and give `dask.array`s.
"""
