"""The tracer: from a Python call to a Graph, and the guards under which that Graph is valid.

Like TorchDynamo, it interprets the function's bytecode, with proxies in place of the user's
objects. Start at `tracer.trace`, which returns a `Trace`. The words used throughout:

- proxy: stands for a value while tracing, and records how it is used (proxies.py)
- external: existed before the trace began, as an argument, a global or an attribute does
- label: the user's name for an external value, such as `self.grid.E`
- step: one Python operation that a Trace repeats on each call (steps.py)
- guard: a step that checks an assumption. If it fails, the Trace does not apply to the call.
- effect: a step that runs after the Graph, such as a store to an attribute
- symbol: a proxy for a number that changes between calls. To *pin* one is to guard its value.
- split: the end of a trace before an instruction that cannot be traced (Dynamo's graph break).
  The call's frames are *suspended*, Python runs that instruction, and another trace *resumes*.
"""
