"""`--tune`: search the choices of each layer and of the whole plan by measurement, and keep what proves faster.

`tuner.py` is the way in. The stages import `decisions.py`, `problems.py` and `subject.py`, which load no OpenCL.
"""
