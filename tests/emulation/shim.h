// What CUDA gives a kernel, for a host compiler. threads.cpp defines the rest.
#define __global__
#define __device__
#define __shared__ static
#define __launch_bounds__(threads)
#define __builtin_assume_aligned(address, bytes) checked_alignment(address, bytes)

struct Index { unsigned x; };
extern Index threadIdx, blockIdx, gridDim;

void __syncthreads();
void shuffle(void* value, int bytes, int distance);
const void* checked_alignment(const void* address, unsigned long bytes);
float from_f16(unsigned short bits);
unsigned short to_f16(double x);

template <class T> T __shfl_xor_sync(unsigned, T value, int distance) {
  shuffle(&value, sizeof value, distance);
  return value;
}

inline long long min(long long a, long long b) { return a < b ? a : b; }
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }

// Declared here because parsing math.h takes longer than compiling a plan's kernels.
#define UNARY(name) double name(double) noexcept; float name##f(float) noexcept;
#define BINARY(name) double name(double, double) noexcept; float name##f(float, float) noexcept;
extern "C" {
UNARY(fabs) UNARY(floor) UNARY(sqrt) UNARY(exp) UNARY(log) UNARY(tanh) UNARY(sin) UNARY(cos)
UNARY(tan) UNARY(asin) UNARY(acos) UNARY(atan)
UNARY(sinh) UNARY(cosh) UNARY(asinh) UNARY(acosh) UNARY(atanh)
BINARY(pow) BINARY(fmod)
double fma(double, double, double) noexcept; float fmaf(float, float, float) noexcept;
}

// The turns of loops that the running thread has taken.
extern long long turns;
#ifndef THREADS_CPP
#define for(...) for (__VA_ARGS__) if (++turns)
#define while(condition) while (++turns, condition)
#endif
