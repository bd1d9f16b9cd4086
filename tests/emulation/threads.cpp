// Runs a kernel's threads as coroutines, one at a time.
//
// A warp runs on until it reaches a barrier, whatever the others have done. So a missing barrier
// gives a wrong result, in the forward order of threads or in the backward one.
#include <math.h>
#include <setjmp.h>
#include <string.h>
#include <ucontext.h>

#include <utility>

#define THREADS_CPP
#include "shim.h"

Index threadIdx, blockIdx, gridDim;
long long turns, most_turns;

namespace {

constexpr int MAX_THREADS = 1024, WARP = 32, MAX_ARGUMENTS = 128;
enum Stop { DONE = 1, BARRIER, SHUFFLE };

struct Thread {
  jmp_buf resume;
  bool is_started;
  char posted[8];
  alignas(16) char stack[1 << 16];
} threads[MAX_THREADS];

jmp_buf scheduler;
Stop last_stop;
void* kernel;
long long arguments[MAX_ARGUMENTS];
const char* fault;

void yield(Stop stop) {
  const long long own_turns = turns;
  last_stop = stop;
  if (!_setjmp(threads[threadIdx.x].resume)) _longjmp(scheduler, 1);
  turns = own_turns;
}

// Every parameter is 64 bits wide, and the caller clears up those that are spare.
template <size_t... I> void call(std::index_sequence<I...>) {
  ((void (*)(decltype(I)...))kernel)(arguments[I]...);
}

void thread_main() {
  for (;;) {
    turns = 0;
    call(std::make_index_sequence<MAX_ARGUMENTS>());
    if (turns > most_turns) most_turns = turns;
    yield(DONE);
  }
}

Stop run_thread(int number) {
  Thread& thread = threads[threadIdx.x = number];
  if (_setjmp(scheduler)) return last_stop;
  if (thread.is_started) _longjmp(thread.resume, 1);
  thread.is_started = true;
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {thread.stack, 0, sizeof thread.stack};
  makecontext(&context, thread_main, 0);
  setcontext(&context);
  __builtin_unreachable();
}

// Runs `count` threads or warps, which must all stop for the same reason.
template <class Run> Stop together(int count, bool is_backward, Run run) {
  Stop stop = run(is_backward ? count - 1 : 0);
  for (int i = 1; i < count; ++i)
    if (run(is_backward ? count - 1 - i : i) != stop) fault = "threads diverged at a barrier";
  return stop;
}

}  // namespace

void __syncthreads() { yield(BARRIER); }

void shuffle(void* value, int bytes, int distance) {
  if (distance >= WARP) fault = "a shuffle reached outside its warp";
  memcpy(threads[threadIdx.x].posted, value, bytes);
  yield(SHUFFLE);
  memcpy(value, threads[threadIdx.x ^ distance % WARP].posted, bytes);
  yield(SHUFFLE);
}

const void* checked_alignment(const void* address, unsigned long bytes) {
  if ((unsigned long)address % bytes) fault = "a vector was misaligned";
  return address;
}

float from_f16(unsigned short bits) {
  int exponent = bits >> 10 & 31, fraction = bits & 1023;
  float size = exponent ? ldexpf(fraction + 1024, exponent - 25) : ldexpf(fraction, -24);
  if (exponent == 31) size = fraction ? NAN : INFINITY;
  return bits >> 15 ? -size : size;
}

unsigned short to_f16(double x) {
  int sign = signbit(x) ? 0x8000 : 0;
  if (!(fabs(x) < 65520)) return isnan(x) ? 0x7FFF : sign | 0x7C00;
  int exponent = fabs(x) < 0x1p-14 ? -14 : ilogb(x);
  return sign | (((exponent + 14) << 10) + (int)rint(ldexp(fabs(x), 10 - exponent)));
}

// Returns what went wrong, or null.
extern "C" const char* launch(
    void* function, int blocks, int block_threads, long long* values, int count, bool is_backward) {
  if (count > MAX_ARGUMENTS) return "too many arguments";
  kernel = function, gridDim.x = blocks, fault = nullptr, most_turns = 0;
  memcpy(arguments, values, count * sizeof *values);
  auto run_warp = [=](int warp) {
    Stop stop;
    do stop = together(WARP, is_backward, [=](int lane) { return run_thread(warp * WARP + lane); });
    while (stop == SHUFFLE && !fault);
    return stop;
  };
  for (int block = 0; block < blocks && !fault; ++block) {
    blockIdx.x = is_backward ? blocks - 1 - block : block;
    while (together(block_threads / WARP, is_backward, run_warp) == BARRIER && !fault) {}
  }
  if (fault)
    for (Thread& thread : threads) thread.is_started = false;
  return fault;
}
