"""NVIDIA GPUs, through CuPy and generated CUDA C."""
