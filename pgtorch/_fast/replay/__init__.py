"""Record an ordinary PyTorch update once, and replay it many times in one kernel. docs/code.md explains the design.

recorder.py     lists the operations of one update
elementwise.py  the operations on single numbers
composite.py    all other operations, in terms of those and of `kernels.py`
program.py      turns the list into calls, and replays them
"""
