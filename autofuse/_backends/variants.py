"""The GPU variants of eager and Inductor. Each wraps a backend, and changes how it is loaded."""

from autofuse._backends import cudnn, eager, inductor, tf32
from autofuse._backends.cudagraph import CudaGraph

EAGER_BENCHMARK = cudnn.WithBenchmarkFlag(eager.WITH_STRIDES, benchmark=True)
EAGER_HEURISTIC = cudnn.WithBenchmarkFlag(eager.WITH_STRIDES, benchmark=False)
EAGER_NO_CUDNN = eager.Substituting(cudnn.without_cudnn)
EAGER_TF32 = eager.Substituting(tf32.in_tf32)
EAGER_CUDAGRAPH = CudaGraph(eager.WITH_STRIDES, on_tape=True)

INDUCTOR_BENCHMARK = cudnn.WithBenchmarkFlag(inductor.DEFAULT, benchmark=True)
INDUCTOR_CUDAGRAPH = CudaGraph(inductor.DEFAULT)
INDUCTOR_BENCHMARK_CUDAGRAPH = CudaGraph(INDUCTOR_BENCHMARK)
