"""From a Graph or a loop to the Graphs of its gradient. Nothing here compiles or times them.

A *tangent* is the gradient that arrives for an output, as in AOTAutograd.
"""
