"""Reverse-mode differentiation, from tape entries to tape entries.

The backward pass is recorded beside the forward one in the same primitives. So the two are scheduled as one forest,
and either can be differentiated again. From the outside in:

    functions       `grad` and `vjp`: arguments, containers and errors
    tape            a program cut from a call's tape, and its backward pass recorded there
    reverse         the pass itself, which is pure
    invariance      values whose cotangent is known to cancel
    cotangents      sums of contributions, to all of a value or to a box of it
    rules, slopes   the transpose of each primitive, and the derivative of each scalar operation
    mirrors         one matrix product for both operands of a symmetric one
    products        cotangents as products of factors that have not been multiplied out
    program         flat steps, and the builder that adds to them

`trace.activity` keeps what is being differentiated on the tape, and away from NumPy.
"""
