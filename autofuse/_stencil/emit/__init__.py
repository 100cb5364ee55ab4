"""From kernels to text: C++, CUDA, and the Python that calls them."""
