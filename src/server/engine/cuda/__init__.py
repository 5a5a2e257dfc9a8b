"""The engine's path on a GPU: Triton kernels, replayed as CUDA graphs. Only this folder needs Triton."""
