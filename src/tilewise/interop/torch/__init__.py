"""The PyTorch front end: `torch.compile(model, backend="tilewise")`, and `tw.jit` on tensors.

Dynamo and AOTAutograd give a graph of ATen operators, with the backward pass in it if one is needed. Then:

    backend             the entry point, and the forward and backward functions that AOTAutograd calls
    jit                 `tw.jit` and `explain`, in terms of the backend
    decompositions      the operators that PyTorch is asked to write in terms of others
    graphs              what is known of a node before there are any shapes
    training            a graph's forward and backward passes, and what is saved between them
    passes              a graph as stages of compiled work, between the operators that PyTorch runs
    stages              one stage, recorded for concrete shapes and compiled
    pieces              a long stage as several programs
    keeping             which values a stage stores for later ones, and which those compute again
    recording           a graph's nodes on a tape
    operators, values   ATen's operators in terms of the tape's primitives, recorded through the hooks
    tensors             PyTorch's memory as NumPy's
"""
