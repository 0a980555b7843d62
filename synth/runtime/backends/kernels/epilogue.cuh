// An epilogue on a lane's 16 bytes of a finished sum. lowering/epilogue.py writes the three functions below, and
// defines ARRAYS, SCALARS, HAS_MEAN, LINE_BYTES, and a bit for each array in the masks IS_FLOAT32, IS_COLUMNS,
// IS_SHARD and IS_WRITTEN.
//
// A *line* is a row of the caller's array, since a row here is what a warp moves at once.

typedef float Elements[ARRAYS + 1];
__device__ __forceinline__ void find_scalars(float mean, const float* number, float* scalar);
__device__ __forceinline__ float averaged(float total, Elements& array, const float* number, float* scalar);
__device__ __forceinline__ float finished(float total, Elements& array, const float* number, float* scalar);

// Every kernel adds a line up in the same order: a lane's elements, the lanes of a row, and then the rows.
__device__ float sum_of_lanes(float x) {
#pragma unroll
  for (int apart = 16; apart; apart /= 2) x = add(x, __uint_as_float(__shfl_xor_sync(ALL, __float_as_uint(x), apart)));
  return x;
}
// Lane l has added the sums of rows l, l + 32, and so on.
__device__ float mean_of_line(float rows) { return multiply(sum_of_lanes(rows), (float)sizeof(Stored) / (LINE_BYTES + !LINE_BYTES)); }

// The lane's part of the epilogue's arrays, for the `bytes` at byte `at` of the sum.
struct Operands {
  union Part { Vector vector[2]; float wide[PER_VECTOR]; } part[ARRAYS + 1];
  i64 at, in_shard;
  int bytes;

  __device__ static constexpr int width(int array) { return IS_FLOAT32 >> array & 1 ? 4 / sizeof(Stored) : 1; }
  __device__ char* address(const Arguments& given, int array) const {
    return given.array[array] + width(array) * (IS_SHARD >> array & 1 ? in_shard : IS_COLUMNS >> array & 1 ? (u64)at % (LINE_BYTES + !LINE_BYTES) : at);
  }

  template <bool IS_ALIGNED> __device__ __forceinline__ void load(const Arguments& given, i64 its_at, i64 left) {
    at = its_at, bytes = max(0LL, min(left, 16LL));
    if (IS_SHARD) {
      i64 low = 0;
      for (i64 high = given.owned_ranges; high - low > 1;) (given.owned[(low + high) / 2].start <= at ? low : high) = (low + high) / 2;
      in_shard = at - given.owned[low].skipped;
    }
#pragma unroll
    for (int array = 0; array < ARRAYS; array++)
#pragma unroll
      for (int half = 0; half < width(array); half++) {
        Vector& vector = part[array].vector[half] = {};
        const char* from = address(given, array) + 16 * half;
        if (bytes && IS_ALIGNED) vector.bits = load_data(from, true);
        else if (bytes) vector = load_some(from, bytes * width(array) - 16 * half);
      }
  }

  __device__ __forceinline__ void elements(int i, Elements& element) const {
#pragma unroll
    for (int array = 0; array < ARRAYS; array++)
      element[array] = IS_FLOAT32 >> array & 1 ? part[array].wide[i] : part[array].vector[0].wide(i);
  }

  // The whole warp calls it: what this row adds to its line's mean.
  __device__ __forceinline__ float sum(const Arguments& given, const Vector& total) const {
    float mine = 0, scalar[SCALARS + 1];
    find_scalars(0, given.number, scalar);
#pragma unroll
    for (int i = 0; i < PER_VECTOR; i++) {
      Elements element;
      elements(i, element);
      if (i * (int)sizeof(Stored) < bytes) mine = add(mine, averaged(total.wide(i), element, given.number, scalar));
    }
    return sum_of_lanes(mine);
  }

  template <bool IS_ALIGNED> __device__ __forceinline__ void finish(const Arguments& given, Vector& total, float* scalar) {
    float result[PER_VECTOR], changed[ARRAYS + 1][PER_VECTOR];
#pragma unroll
    for (int i = 0; i < PER_VECTOR; i++) {
      Elements element;
      elements(i, element);
      result[i] = finished(total.wide(i), element, given.number, scalar);
#pragma unroll
      for (int array = 0; array < ARRAYS; array++) (IS_FLOAT32 >> array & 1 ? part[array].wide : changed[array])[i] = element[array];
    }
    total = narrowed(result);
#pragma unroll
    for (int array = 0; array < ARRAYS; array++) {
      if (!(IS_FLOAT32 >> array & 1)) part[array].vector[0] = narrowed(changed[array]);
#pragma unroll
      for (int half = 0; half < width(array) && IS_WRITTEN >> array & 1 && bytes; half++) {
        char* to = address(given, array) + 16 * half;
        if (IS_ALIGNED) store_data(to, part[array].vector[half].bits, true);
        else store_some(to, bytes * width(array) - 16 * half, part[array].vector[half]);
      }
    }
  }
};
