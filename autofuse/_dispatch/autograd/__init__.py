"""Runs forward and backward Graphs as nodes of autograd's graph. `_gradients` derives the Graphs.

calls.py is for one call, and loop_calls.py for a time loop. transforms.py adds `torch.func`.
"""
