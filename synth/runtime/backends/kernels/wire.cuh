// Narrow wires, with the roundings of runtime/lowering/wires.py. The host defines WIRE, and PACKED_BYTES for a row.
//
// A packed row has each lane's first word, then each lane's second, if any, and then float8's scale. The whole warp
// calls these functions, and a lane beyond the end of the data holds zeros.

enum WireFormat { NO_WIRE, BFLOAT16, FLOAT8 };
const int PACKED_WORDS = PACKED_BYTES / 128;

// What lies beyond a lane's words is `scale`.
struct Packed { unsigned word[2], scale; };

// To nearest even, from at most 448. Float8 has 3 bits of mantissa, and its numbers below 2^-6 are subnormal.
__device__ unsigned to_float8(float x) {
  const unsigned bits = __float_as_uint(x), size = bits & 0x7fffffff;
  const unsigned subnormal = __float_as_uint(add(__uint_as_float(size), 16384.f)) & 15;
  return bits >> 31 << 7 | (size < 121 << 23 ? subnormal : ((size + 0x7ffff + (size >> 20 & 1)) >> 20) - (120 << 3));
}
__device__ float from_float8(unsigned code) {
  return multiply(__uint_as_float(code >> 7 << 31 | (code & 127) << 20), half_to_the(-120));
}

__device__ Packed pack(const Vector& vector) {
  Packed packed = {};
  if (WIRE == BFLOAT16) {
#pragma unroll
    for (int i = 0; i < 2; i++) {
      const float pair[] = {vector.wide(2 * i), vector.wide(2 * i + 1)};
      packed.word[i] = BFloat::narrow(pair);
    }
    return packed;
  }
  unsigned largest = 0;
#pragma unroll
  for (int i = 0; i < PER_VECTOR; i++) largest = max(largest, __float_as_uint(vector.wide(i)) & 0x7fffffff);
#pragma unroll
  for (int apart = 16; apart; apart /= 2) largest = max(largest, (unsigned)__shfl_xor_sync(ALL, largest, apart));
  // The least power of two that brings the row within 448, which is 1.75 * 2^8.
  const int exponent = max((int)((largest + 0x1fffff) >> 23) - 135, -117);
  packed.scale = largest < 0x7f800000 ? __float_as_uint(half_to_the(-exponent)) : ~0u;
#pragma unroll
  for (int i = 0; i < PER_VECTOR; i++)
    packed.word[i / 4 % 2] |= (to_float8(multiply(vector.wide(i), half_to_the(exponent))) & 255) << i % 4 * 8;
  return packed;
}

__device__ Vector unpack(const Packed& packed) {
  float element[PER_VECTOR];
#pragma unroll
  for (int i = 0; i < PER_VECTOR; i++)
    element[i] = WIRE == BFLOAT16 ? BFloat::widen(packed.word[i / 2 % 2], i % 2)
                                  : multiply(from_float8(packed.word[i / 4 % 2] >> i % 4 * 8 & 255), __uint_as_float(packed.scale));
  return narrowed(element);
}

__device__ Packed load_packed(const char* row, int lane) {
  Packed packed = {};
#pragma unroll
  for (int i = 0; i < PACKED_WORDS; i++) packed.word[i] = load_word(row + i * 128 + lane * 4);
  if (WIRE == FLOAT8) packed.scale = load_word(row + PACKED_WORDS * 128);
  return packed;
}
__device__ void store_packed(char* row, int lane, const Packed& packed) {
#pragma unroll
  for (int i = 0; i < PACKED_WORDS; i++) store_word(row + i * 128 + lane * 4, packed.word[i]);
  if (WIRE == FLOAT8 && lane == 0) store_word(row + PACKED_WORDS * 128, packed.scale);
}
