"""The stencil fuser: from a Graph to fused C++ or CUDA kernels. `compiler` lists the passes."""
