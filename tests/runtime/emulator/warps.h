// Enough of CUDA, and all of system.cuh and clock.cuh, to run the fused kernel on a CPU. warps.cpp has the rest.
// device.py rewrites the PTX of float32 arithmetic. Other PTX does nothing, so float16 does not work.

typedef long long i64;
typedef unsigned long long u64;
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct Index { unsigned x; };
struct Place { Index thread, block, grid, threads; };

// The standard headers would take longer to compile than a kernel.
template <class T> T min(T a, T b) { return b < a ? b : a; }
template <class T> T max(T a, T b) { return a < b ? b : a; }
#define fabsf __builtin_fabsf
#define sqrtf __builtin_sqrtf

const Place& place();
#define threadIdx place().thread
#define blockIdx place().block
#define blockDim place().threads
#define gridDim place().grid

// Each waits for the whole warp or block.
u64 __shfl_sync(unsigned, u64 value, int lane);
unsigned __ballot_sync(unsigned, bool vote);
bool all_of_block(bool vote);
u64 from_first_thread(u64 value);
#define __any_sync(mask, vote) (__ballot_sync(mask, vote) != 0)
#define __shfl_xor_sync(mask, value, apart) __shfl_sync(mask, value, threadIdx.x % 32 ^ apart)
#define __syncwarp() __ballot_sync(0, 0)

u64 load_relaxed(const u64* at), load_acquire(const u64* at);
void store_relaxed(u64* at, u64 value), store_release(u64* at, u64 value), store_after_loads(u64* at, u64 value);
void load_pair(const char* at, u64& first, u64& second), store_pair(char* at, u64 first, u64 second);
void* touch(const void* at, int bytes, bool writes);
#define load_data(at, reused) (*(uint4*)touch(at, 16, false))
#define store_data(at, bits, reused) (*(uint4*)touch(at, 16, true) = bits)
#define load_element(at) (*(Stored*)touch(at, sizeof(Stored), false))
#define store_element(at, element) (*(Stored*)touch(at, sizeof(Stored), true) = element)
#define load_word(at) (*(unsigned*)touch(at, 4, false))
#define store_word(at, word) (*(unsigned*)touch(at, 4, true) = word)
#define prefetch(at) (*(at))
i64 nanoseconds();

#define add_relaxed(at, value) __atomic_fetch_add(at, value, __ATOMIC_RELAXED)
#define atomicExch(at, value) __atomic_exchange_n(at, value, __ATOMIC_RELAXED)
#define make_uint4(x, y, z, w) uint4{unsigned(x), unsigned(y), unsigned(z), unsigned(w)}
#define __double2ll_rn __builtin_llrint
#define __dmul_rn(a, b) ((double)(a) * (b))
#define __ddiv_rn(a, b) ((a) / (b))
#define __uint_as_float(bits) __builtin_bit_cast(float, (unsigned)(bits))
#define rsqrtf(x) (1 / sqrtf(x))
#define __clz __builtin_clz
#define __float_as_uint(number) __builtin_bit_cast(unsigned, (float)(number))
#define __nanosleep(time)
#define settle(value)
#define await_earlier_kernels()
#define admit_next_kernel()
#define __launch_bounds__(...)
#define __device__
#define __global__
#define __noinline__
#define __forceinline__
#define __grid_constant__
#define asm(...)
