"""Trace what no lazy array would lead to: `np.zeros(n)`, `np.asarray(x)`, `np.einsum` of plain arrays, C routines.

NumPy's protocols hand over only the calls that have a lazy argument. To get the others, a traced call puts stand-ins
in the place of those functions, for the packages in its scope and for as long as its body runs.

    scope       which packages those are; `running` is the way in
    patches     where the stand-ins are put, and how they are taken away
    stand_ins   whether one call of one function is traced
    natives     which Python functions hand arrays to compiled routines, and so get real ones
    creation    NumPy's functions that make or convert an array
    formulas    compiled routines in terms of NumPy
    held        the datasets that a call uses without being passed them
"""
