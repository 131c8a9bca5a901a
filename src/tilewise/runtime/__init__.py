"""Run compiled programs: threads, arenas and the cache of machine code. It imports no compiler stage."""
