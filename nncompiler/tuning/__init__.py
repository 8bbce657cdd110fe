"""`--tune`: search the choices of each layer and of the whole plan by measurement, and keep what proves faster.

`tuner.py` is the way in. Only `decisions.py` may be imported without loading OpenCL.
"""
