// The element types and the operators. The host defines ELEMENT (a format below) and OP (an operator below).

typedef long long i64;

// CuPy compiles with -ftz=true. PTX is exempt, so that subnormal floats survive as they do in NumPy.
__device__ float add(float a, float b) { asm("add.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
__device__ float multiply(float a, float b) { asm("mul.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
__device__ float divide(float a, float b) { asm("div.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
__device__ bool less(float a, float b) {
  int result;
  asm("set.lt.s32.f32 %0, %1, %2;" : "=r"(result) : "f"(a), "f"(b));
  return result;
}
__device__ double add(double a, double b) { return a + b; }
__device__ double multiply(double a, double b) { return a * b; }

// Integers wrap around, which C++ promises only for the unsigned ones.
template <class T> __device__ T add(T a, T b) { return (unsigned long long)a + (unsigned long long)b; }
template <class T> __device__ T multiply(T a, T b) { return (unsigned long long)a * (unsigned long long)b; }
template <class T> __device__ bool less(T a, T b) { return a < b; }

// An average of floats carries the sum of n inputs halved ceil(log2 n) times: that never overflows, and rounds alike.
__device__ float half_to_the(int times) { return __uint_as_float((127 - times) << 23); }
__device__ float halved(float a, int times) { return multiply(a, half_to_the(times)); }
__device__ double halved(double a, int times) { return a * half_to_the(times); }
template <class T> __device__ T halved(T a, int) { return a; }
__device__ float average(float total, int n) { return divide(total, halved((float)n, 32 - __clz(n - 1))); }
__device__ double average(double total, int n) { return total / halved((double)n, 32 - __clz(n - 1)); }
template <class T> __device__ T average(T total, int n) { return total / n; }

// A format is stored as one type and combined as another. A Word of elements is converted at once: taking halves
// apart and putting them together costs more instructions than the sum.
template <class T> struct Plain {
  typedef T Stored, Word, Wide;
  static __device__ T widen(T x, int) { return x; }
  static __device__ T narrow(const T* x) { return *x; }
};

struct Pair {
  typedef unsigned short Stored;
  typedef unsigned Word;
  typedef float Wide;
};

struct Half : Pair {
  static __device__ float widen(Word pair, int place) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"((Stored)(pair >> 16 * place)));
    return x;
  }
  static __device__ Word narrow(const float* x) {
    Word pair;
    asm("{ .reg .f16 low, high; cvt.rn.f16.f32 low, %1; cvt.rn.f16.f32 high, %2; mov.b32 %0, {low, high}; }" : "=r"(pair) : "f"(x[0]), "f"(x[1]));
    return pair;
  }
};

struct BFloat : Pair {
  static __device__ float widen(Word pair, int place) { return __uint_as_float(place ? pair & 0xffff0000 : pair << 16); }
  static __device__ Word narrow(const float* x) {
    Word pair = 0;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(x[0]), "f"(x[1]));
#else  // the same bits by hand: to nearest even, and one NaN
    for (int place = 0; place < 2; place++) {
      const unsigned bits = __float_as_uint(x[place]);
      pair |= (x[place] != x[place] ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16) << 16 * place;
    }
#endif
    return pair;
  }
};

typedef ELEMENT Format;
typedef Format::Stored Stored;
typedef Format::Wide Wide;

enum Operator { SUM, PROD, MIN, MAX, AVG };

__device__ Wide apply(Wide a, Wide b) {
  if (OP == MIN) return less(a, b) || a != a ? a : b;
  if (OP == MAX) return less(b, a) || a != a ? a : b;
  return OP == PROD ? multiply(a, b) : add(a, b);
}
