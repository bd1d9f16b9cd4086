"""What runs a lowered program: node by node on arrays, or as compiled kernels."""
