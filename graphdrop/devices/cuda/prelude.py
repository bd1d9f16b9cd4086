"""The CUDA C that every kernel builds on, and the options it is compiled with.

It includes no header, so compiling is quick and needs no toolkit beyond NVRTC itself.
"""

BLOCK_THREADS = 256
WARP_THREADS = 32
# The most that one load or store moves. Every address but a loop's row's is a multiple of it.
VECTOR_BYTES = 16

# Subnormals are kept and a * b + c rounds twice, so plain arithmetic gives NumPy's bits.
OPTIONS = ("--std=c++17", "--ftz=false", "--fmad=false")

PRELUDE = (
    f"constexpr int BLOCK = {BLOCK_THREADS}, WARP = {WARP_THREADS};\n"
    + r"""
using u8 = unsigned char;
using i32 = int;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;
using f32 = float;
using f64 = double;
struct f16 { unsigned short bits; };

#ifdef __CUDACC_RTC__  // An emulator of the GPU supplies its own.
__device__ inline f32 from_f16(unsigned short bits) {
  f32 x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

__device__ inline unsigned short to_f16(f32 x) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}

__device__ inline unsigned short to_f16(f64 x) {
  unsigned short bits;
  asm("cvt.rn.f16.f64 %0, %1;" : "=h"(bits) : "d"(x));
  return bits;
}
#endif

// N neighbouring elements, which one instruction can load or store.
template <class T, int N> struct alignas(N * sizeof(T)) Lanes { T at[N]; };

template <int N, class T> __device__ inline Lanes<T, N>& lanes_at(const T* address) {
  return *(Lanes<T, N>*)__builtin_assume_aligned(address, N * sizeof(T));
}

#define EACH_LANE(N) _Pragma("unroll") for (int lane = 0; lane < N; ++lane)

#define EACH_JOB(job, first, count, per_block) \
  for (i64 job = blockIdx.x * i64(per_block) + (first); job < (count); \
       job += gridDim.x * i64(per_block))

// The `size` threads of a block that share an item, `spacing` apart. Both are powers of two.
struct Team {
  int size, spacing, member, number;

  __device__ Team(int size, int spacing) : size(size), spacing(spacing) {
    const int thread = threadIdx.x, run = thread / spacing;
    member = run % size;
    number = run / size * spacing + thread % spacing;
  }

  // The value of the member `distance` threads away. Every thread of the block must ask.
  template <class T> __device__ T exchange(T value, int distance) const {
    if (distance < WARP) return __shfl_xor_sync(~0u, value, distance);
    __shared__ T posted[BLOCK];
    posted[threadIdx.x] = value;
    __syncthreads();
    value = posted[threadIdx.x ^ distance];
    __syncthreads();
    return value;
  }
};
"""
)
