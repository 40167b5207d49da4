// The functions that generated kernels call. They need no header, since NVRTC comes with none.
// Without __CUDA_ARCH__ the includer supplies CUDA's built-in names, and the source runs on a host.
#pragma once

#include <string_view>

namespace refleet::detail {

inline constexpr std::string_view kKernelPrelude = R"cuda(
#define INLINE static __device__ __forceinline__
#define EACH _Pragma("unroll") for (int k = 0; k < kWidth; ++k)

struct bf16 { unsigned short bits; };
struct f16 { unsigned short bits; };
typedef float f32;
typedef unsigned char u8;
typedef long long i64;

template <typename T> INLINE float widen(T x) { return (float)x; }
INLINE float widen(bf16 x) { return __uint_as_float((unsigned)x.bits << 16); }
template <typename T> INLINE T narrow(float x) { return (T)x; }

// The bits of the nearest bfloat16, in the upper half.
INLINE unsigned bf16_bits(float x) {
#if __CUDA_ARCH__ >= 800
  // The conversion of a pair runs at four times the rate of a single one's.
  unsigned bits;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(x), "f"(0.f));
  return bits;
#else
  const unsigned bits = __float_as_uint(x);
  return x != x ? 0x7fff0000u : (bits + 0x7fffu + ((bits >> 16) & 1u)) & 0xffff0000u;
#endif
}
template <> __device__ __forceinline__ bf16 narrow<bf16>(float x) {
  return {(unsigned short)(bf16_bits(x) >> 16)};
}

#ifdef __CUDA_ARCH__
INLINE float half_to_float(unsigned short bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}
INLINE unsigned short float_to_half(float x) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}
#endif
INLINE float widen(f16 x) { return half_to_float(x.bits); }
template <> __device__ __forceinline__ f16 narrow<f16>(float x) { return {float_to_half(x)}; }

INLINE float round_bf16(float x) { return __uint_as_float(bf16_bits(x)); }
INLINE float round_f16(float x) { return half_to_float(float_to_half(x)); }

// Whole words, which the compiler moves with one instruction for every 16 bytes.
template <int kBytes> struct alignas(kBytes < 16 ? kBytes : 16) Words { unsigned at[kBytes / 4]; };
template <> struct Words<2> { unsigned short at[1]; };
template <> struct Words<1> { unsigned char at[1]; };
template <typename T> union Vector { Words<sizeof(T) * kWidth> words; T at[kWidth]; };

template <typename T> INLINE void load_vector(float* values, const T* first) {
  Vector<T> vector;
  vector.words = *(const Words<sizeof(T) * kWidth>*)first;
  EACH values[k] = widen(vector.at[k]);
}
template <typename T> INLINE void store_vector(T* first, const float* values) {
  Vector<T> vector;
  EACH vector.at[k] = narrow<T>(values[k]);
  *(Words<sizeof(T) * kWidth>*)first = vector.words;
}

// ATen contracts a product and a sum within one op, but never across two. The intrinsics keep the
// compiler from doing so.
INLINE float op_copy(float x) { return x; }
INLINE float op_neg(float x) { return -x; }
INLINE float op_relu(float x) { return x < 0.f ? 0.f : x; }
INLINE float op_add(float x, float y) { return __fadd_rn(x, y); }
INLINE float op_sub(float x, float y) { return __fsub_rn(x, y); }
INLINE float op_mul(float x, float y) { return __fmul_rn(x, y); }
INLINE float op_div(float x, float y) { return __fdiv_rn(x, y); }
INLINE float op_gate(float x, float y) { return y <= 0.f ? 0.f : x; }
INLINE float op_fma(float x, float y, float z) { return fmaf(x, y, z); }
INLINE float op_eq(float x, float y) { return x == y ? 1.f : 0.f; }
INLINE float op_select(float flag, float x, float y) { return flag != 0.f ? x : y; }
INLINE float op_bit(float byte, float at) { return ((int)byte >> ((int)at & 7)) & 1 ? 1.f : 0.f; }
INLINE float op_exp(float x) { return expf(x); }
INLINE float op_log(float x) { return logf(x); }
INLINE float op_sqrt(float x) { return sqrtf(x); }
INLINE float op_rsqrt(float x) { return rsqrtf(x); }
INLINE float op_sin(float x) { return sinf(x); }
INLINE float op_cos(float x) { return cosf(x); }
INLINE float op_tanh(float x) { return tanhf(x); }
INLINE float op_erf(float x) { return erff(x); }
INLINE float op_sigmoid(float x) { return 1.f / (1.f + expf(-x)); }
INLINE float op_silu(float x) { return x / (1.f + expf(-x)); }
INLINE float op_silu_backward(float gradient, float x) {
  const float s = op_sigmoid(x);
  return op_mul(gradient * s, 1.f + x * (1.f - s));
}

#define ROOT_OF_HALF 0.70710678118654752f
#define ROOT_OF_2_OVER_PI 0.79788456080286536f
#define CUBIC 0.044715f
INLINE float op_gelu(float x) { return op_mul(x * 0.5f, 1.f + erff(x * ROOT_OF_HALF)); }
INLINE float op_gelu_backward(float gradient, float x) {
  const float below = 0.5f * (1.f + erff(x * ROOT_OF_HALF));
  const float density = expf(-0.5f * x * x) * (0.5f * ROOT_OF_2_OVER_PI);
  return op_mul(gradient, below + x * density);
}
INLINE float gelu_tanh_of(float x) { return tanhf(ROOT_OF_2_OVER_PI * (x + CUBIC * (x * x * x))); }
INLINE float op_gelu_tanh(float x) { return op_mul(0.5f * x, 1.f + gelu_tanh_of(x)); }
INLINE float op_gelu_tanh_backward(float gradient, float x) {
  const float t = gelu_tanh_of(x);
  const float slope = ROOT_OF_2_OVER_PI * (1.f + 3.f * CUBIC * (x * x));
  return op_mul(gradient, 0.5f * (1.f + t) + 0.5f * x * (1.f - t * t) * slope);
}

struct op_sum {
  INLINE float start() { return 0.f; }
  INLINE float join(float x, float y) { return x + y; }
};
struct op_max {
  INLINE float start() { return __uint_as_float(0xff800000u); }
  INLINE float join(float x, float y) { return fmaxf(x, y); }
};

// Gives each of a row's threads the total. They are a power of two: part of a warp, or a block.
template <typename Op> INLINE float across_row(float x) {
  for (unsigned step = min(blockDim.x, 32u) / 2; step > 0; step /= 2) {
    x = Op::join(x, __shfl_xor_sync(0xffffffffu, x, step));
  }
  if (blockDim.x > 32) {
    __shared__ float by_warp[32];
    __syncthreads();
    if (threadIdx.x % 32 == 0) {
      by_warp[threadIdx.x / 32] = x;
    }
    __syncthreads();
    x = by_warp[0];
    for (unsigned warp = 1; warp < blockDim.x / 32; ++warp) {
      x = Op::join(x, by_warp[warp]);
    }
  }
  return x;
}
)cuda";

}  // namespace refleet::detail
