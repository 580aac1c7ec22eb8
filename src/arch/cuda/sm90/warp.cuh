// Warps and warpgroups, wrappers of single instructions, and ways to steer the compiler's scheduling.
#pragma once

#include "base/portable.hpp"

#define REGARD_SM90 __device__ __forceinline__

namespace regard::sm90 {

inline constexpr int warp_size = 32;
inline constexpr int group_warps = 4;
inline constexpr int group_threads = group_warps * warp_size;
inline constexpr uint32_t all_lanes = 0xFFFFFFFFU;

// Each call reads the number again. Otherwise what depends on it is hoisted out of loops, and spills.
REGARD_SM90 int lane() {
  uint32_t index = 0;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return static_cast<int>(index % warp_size);
}

// Tells the compiler that all lanes share the value, so that what depends on it uses uniform registers.
template <class T>
REGARD_SM90 T uniform(T value) {
  return __shfl_sync(all_lanes, value, 0);
}

REGARD_SM90 bool any_lane(bool condition) { return __any_sync(all_lanes, condition) != 0; }

// Returns true in exactly one lane of the warp.
REGARD_SM90 bool elected() {
  uint32_t chosen = 0;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p;}" : "=r"(chosen));
  return chosen != 0;
}

// Warpgroups trade registers with these two. Every warp of the group must call.
template <int Registers>
REGARD_SM90 void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

template <int Registers>
REGARD_SM90 void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

// A scheduling fence. ptxas misjudges how long products and waits take, and slows the code by reordering it
// round them. It moves nothing past a pmevent, which only signals a profiler.
REGARD_SM90 void keep_order() { asm volatile("pmevent 0;" ::: "memory"); }

// Forces the value to be in a register at this point, so that computing it is not moved past here.
REGARD_SM90 void pin_value(float& x) { asm volatile("" : "+f"(x)::"memory"); }

// Moves one half of a word to its top. The asm is volatile, since the compiler would otherwise unpack a whole
// tile at once, and spill.
REGARD_SM90 uint32_t high_half_here(uint32_t pair, int which) {
  asm volatile("prmt.b32 %0, %0, 0, %1;" : "+r"(pair) : "r"(which == 0 ? 0x1010 : 0x3232));
  return pair;
}

// Stops the compiler from turning a rare branch into predicated instructions, which would always be issued.
// It does so with a loop that never repeats, as long as the argument is not 0xFFFFFFFF.
REGARD_SM90 void keep_branch(uint32_t not_all_ones) {
  asm volatile("{.reg .pred p;\nnever: pmevent 0; setp.eq.u32 p, %0, 0xFFFFFFFF; @p bra.uni never;}" ::"r"(
                   not_all_ones)
               : "memory");
}

// Waits for the stream's earlier kernels, and lets the next one start; see launch.hpp.
REGARD_SM90 void await_earlier_kernels() {
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
}

REGARD_SM90 uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// These add to global memory and return nothing, so the thread does not wait.
REGARD_SM90 void add_atomically(float* four, float4 x) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(four), "f"(x.x), "f"(x.y), "f"(x.z),
               "f"(x.w));
}

REGARD_SM90 void add_atomically(double* sum, double x) {
  asm volatile("red.global.add.f64 [%0], %1;" ::"l"(sum), "d"(x));
}

REGARD_SM90 float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

REGARD_SM90 float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

REGARD_SM90 float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

}  // namespace regard::sm90
