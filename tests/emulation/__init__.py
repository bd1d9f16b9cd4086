"""A GPU for machines that have none: a strict stand-in for CuPy that runs CUDA C on the host.

graphdrop's own code runs unchanged on it. It says nothing of the GPU's math library, memory
model or speed.
"""
