// Every access that another GPU can observe, in the terms of the PTX memory model at system scope.

__device__ u64 load_relaxed(const u64* at) {
  u64 value;
  asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(at) : "memory");
  return value;
}
__device__ u64 load_acquire(const u64* at) {
  u64 value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(at) : "memory");
  return value;
}
__device__ void store_relaxed(u64* at, u64 value) {
  asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(at), "l"(value) : "memory");
}
__device__ void store_release(u64* at, u64 value) {
  asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(at), "l"(value) : "memory");
}
// For "I have read your data", once the values read have been stored: a load that has returned cannot change.
__device__ void store_after_loads(u64* at, u64 value) { store_relaxed(at, value); }
// `atomicAdd` would bring the code that sums over a warp.
__device__ u64 add_relaxed(u64* at, u64 value) {
  asm volatile("atom.relaxed.gpu.global.add.u64 %0, [%1], %0;" : "+l"(value) : "l"(at) : "memory");
  return value;
}
// Each of the two words is atomic, the pair is not.
__device__ void load_pair(const char* at, u64& first, u64& second) {
  asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];" : "=l"(first), "=l"(second) : "l"(at) : "memory");
}
__device__ void store_pair(char* at, u64 first, u64 second) {
  asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(at), "l"(first), "l"(second) : "memory");
}

// Data, which flags put in order. What is not `reused` passes through once, and leaves the cache to the rest.
__device__ uint4 load_data(const char* at, bool reused) {
  return reused ? __ldcg((const uint4*)at) : __ldcs((const uint4*)at);
}
__device__ void store_data(char* at, uint4 bits, bool reused) {
  if (reused) __stcg((uint4*)at, bits);
  else __stcs((uint4*)at, bits);
}
__device__ unsigned load_word(const char* at) { return __ldcg((const unsigned*)at); }
__device__ void store_word(char* at, unsigned word) { __stcg((unsigned*)at, word); }
__device__ Stored load_element(const char* at) { return *(const volatile Stored*)at; }
__device__ void store_element(char* at, Stored element) { *(Stored*)at = element; }

// The compiler would put a plain load off until its value is used.
__device__ uint4 prefetch(const uint4* at) {
  uint4 bits;
  asm volatile("ld.global.nc.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(bits.x), "=r"(bits.y), "=r"(bits.z), "=r"(bits.w) : "l"(at));
  return bits;
}

// With OVERLAPS, a kernel is launched while the one before it in the stream still runs.
__device__ void await_earlier_kernels() {
#if OVERLAPS
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
__device__ void admit_next_kernel() {
#if OVERLAPS
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Whatever `value` is made of has been loaded before anything that follows: the compiler keeps this store in place.
__device__ void settle(unsigned value) {
  __shared__ volatile unsigned unread;
  unread = value;
}

// `__syncthreads_and`, for warps that reach it at different places in the code.
__device__ bool all_of_block(unsigned vote) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; barrier.red.and.pred p, 0, p; selp.u32 %0, 1, 0, p; }" : "+r"(vote) :: "memory");
  return vote;
}

// A barrier of the block, through which its first thread hands a value to the others. Once per kernel.
__device__ u64 from_first_thread(u64 value) {
  __shared__ u64 handed;
  if (threadIdx.x == 0) handed = value;
  __syncthreads();
  return handed;
}
