"""From a call of a decorated function to its answer.

    decorator.py      `@autofuse`
    dispatcher.py     tries the function's specializations in turn, and falls back to eager
    specializer.py    handles a miss: guard, trace, cache, build, verify, serve. Start here.
    compile_trace.py  picks the form in which a miss's Graph is compiled
    specialization.py generates the function that serves a hit
    split_call.py     runs a call that has several graphs, or a time loop, whose steps
                      loop_specialization.py serves
    graphs/           from a Graph to what runs it: the cache, the first kernel and the race
    autograd/         calls and loops that need gradients
    loops/            what all compiled loops share

The words used throughout:

- specialization: a Trace with its compiled Graph, as one generated function. That function checks
  the guards, runs the Graph and repeats the call's writes to Python objects.
- to serve a call: to compute its answer
- miss: a call for which no specialization's guards hold
- entry point: a place where a trace begins. That is the start of the function, the instruction
  after a split, or the start of a loop's iteration.
- roots: what a trace reads everything from. They are `(function, args, kwargs)` at the start of
  the function, and `(None, frames, None)` where a split call resumes.
- runner: a callable from a Graph's inputs to its outputs
"""
