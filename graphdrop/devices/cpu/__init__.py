"""The CPU: kernels as vector LLVM IR, run by a native step loop on a pool of threads."""
