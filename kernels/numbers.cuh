// The 16-bit types and their conversions, for kernels that include none of CUDA's headers.

struct Half { unsigned short bits; };
struct BFloat16 { unsigned short bits; };
union Bits { float number; unsigned bits; };

__device__ inline float widen(float x) { return x; }
__device__ inline void narrow(float x, float& y) { y = x; }

__device__ inline float widen(BFloat16 x) {
  Bits wide;
  wide.bits = unsigned(x.bits) << 16;
  return wide.number;
}

__device__ inline void narrow(float x, BFloat16& y) {
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(y.bits) : "f"(x));
#else
  const unsigned bits = Bits{x}.bits;
  y.bits = x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}

#ifdef __CUDA_ARCH__
__device__ inline float widen(Half x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}
__device__ inline void narrow(float x, Half& y) {
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y.bits) : "f"(x));
}
#else  // The tests run the kernels on the host.
inline float widen(Half x) { return __builtin_bit_cast(_Float16, x); }
inline void narrow(float x, Half& y) { y = __builtin_bit_cast(Half, _Float16(x)); }
#endif

// Round two numbers into the halves of a word. From Ampere on, that is one instruction.
template <class T>
__device__ inline unsigned narrow_pair(float low, float high) {
  T first, second;
  narrow(low, first), narrow(high, second);
  return first.bits | unsigned(second.bits) << 16;
}

#if __CUDA_ARCH__ >= 800
template <>
__device__ inline unsigned narrow_pair<Half>(float low, float high) {
  unsigned pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
template <>
__device__ inline unsigned narrow_pair<BFloat16>(float low, float high) {
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
#endif
