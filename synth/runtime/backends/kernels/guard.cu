// Follows one of NCCL's own collectives, whose kernels simply return when they are aborted. `is_aborted` is host memory.

extern "C" __global__ void guard(const volatile long long* is_aborted, char* output, long long bytes, long long kept_from, long long kept_to) {
  if (__syncthreads_or(threadIdx.x == 0 && *is_aborted)) spoil(output, {bytes, kept_from, kept_to}, threadIdx.x, blockDim.x);
}
