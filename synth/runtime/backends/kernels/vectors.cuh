// What all kernels do with data: find a piece of it, and load, combine and store 16 bytes in each lane.

const unsigned ALL = 0xffffffff;
const int PER_VECTOR = 16 / sizeof(Stored), PER_WORD = sizeof(Format::Word) / sizeof(Stored), ROW_BYTES = 512;

union Vector {
  uint4 bits;
  Stored element[PER_VECTOR];
  Format::Word word[PER_VECTOR / PER_WORD];

  __device__ Wide wide(int i) const { return Format::widen(word[i / PER_WORD], i % PER_WORD); }
};

__device__ Vector narrowed(const Wide (&element)[PER_VECTOR]) {
  Vector vector;
#pragma unroll
  for (int i = 0; i < PER_VECTOR; i += PER_WORD) vector.word[i / PER_WORD] = Format::narrow(element + i);
  return vector;
}

// What the caller gives to an epilogue. A shard holds the `owned` ranges of the sum end to end.
struct Arguments {
  char* array[MOST_ARRAYS];
  float number[MOST_NUMBERS];
  const struct Owned { i64 start, skipped; }* owned;  // bytes: where a range begins, and how many before it are others'
  i64 owned_ranges;
};

// The byte at which a fraction of a slice of a block ends: exactly `Slots.borders`, so that all backends agree.
__device__ i64 border(double fraction, int slice, int slices, i64 block_bytes) {
  if (slices > 1) fraction = __ddiv_rn(fraction + slice, slices);
  return min(GRAIN * __double2ll_rn(__dmul_rn(fraction, (i64)((u64)(block_bytes + GRAIN - 1) / GRAIN))), block_bytes);
}

__device__ __noinline__ uint4 load_elements(const char* at, int bytes) {
  Vector vector = {};
#pragma unroll
  for (int i = 0; i < PER_VECTOR; i++)
    if (i * (int)sizeof(Stored) < bytes) vector.element[i] = load_element(at + i * sizeof(Stored));
  return vector.bits;
}
__device__ __noinline__ void store_elements(char* at, int bytes, uint4 bits) {
  const Vector vector = {bits};
#pragma unroll
  for (int i = 0; i < PER_VECTOR; i++)
    if (i * (int)sizeof(Stored) < bytes) store_element(at + i * sizeof(Stored), vector.element[i]);
}

// Up to 16 bytes of an array that need not be aligned.
__device__ Vector load_some(const char* at, int bytes) {
  return {bytes >= 16 && (u64)at % 16 == 0 ? load_data(at, true) : load_elements(at, bytes)};
}
__device__ void store_some(char* at, int bytes, const Vector& vector) {
  if (bytes >= 16 && (u64)at % 16 == 0) store_data(at, vector.bits, true);
  else store_elements(at, bytes, vector.bits);
}

struct Total {
  Wide element[PER_VECTOR];

  __device__ void take(const Vector& vector, bool is_first, int halvings) {
#pragma unroll
    for (int i = 0; i < PER_VECTOR; i++) {
      const Wide operand = OP == AVG ? halved(vector.wide(i), halvings) : vector.wide(i);
      element[i] = is_first ? operand : apply(element[i], operand);
    }
  }
  __device__ Vector result(int divisor) const {
    Wide result[PER_VECTOR];
#pragma unroll
    for (int i = 0; i < PER_VECTOR; i++) result[i] = OP == AVG && divisor ? average(element[i], divisor) : element[i];
    return narrowed(result);
  }
};
