"""Trace ahead of the call: the same steps without values, to report on the work or to keep it.

preview       `explain`
executable    `compile`, whose usual call goes by a `shortcut`
repeats       the same shortcut, for a call of a pure function that repeats an earlier one
replay        an executable from what another front end recorded
exporting     an executable as a native library: `outlines` of its arguments, and `staging` of its work
"""
