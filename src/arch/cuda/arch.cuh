// The `Arch` (arch/kernel.hpp) of NVIDIA GPUs from sm_80 on. A *wave* is a warp, and all of its lanes must
// call a wave operation together.
#pragma once

#include <type_traits>

#include "arch/cuda/pack.cuh"
#include "arch/kernel.hpp"

namespace regard::cuda {

struct Arch {
  using Layout = arch::MmaLayout;
  using Sums = arch::Sums<Layout>;
  using LaneMask = uint32_t;
  static constexpr int wave_size = Layout::wave_size;

  // ---- Lanes, waves and blocks ----

  REGARD_DEVICE static int thread() {
    __builtin_assume(threadIdx.x < 1024);
    return static_cast<int>(threadIdx.x);
  }
  REGARD_DEVICE static int lane() { return static_cast<int>(threadIdx.x % wave_size); }
  REGARD_DEVICE static int wave() { return static_cast<int>(threadIdx.x / wave_size); }

  // Each orders the shared memory accesses before it against those after it.
  REGARD_DEVICE static void barrier() { __syncthreads(); }
  REGARD_DEVICE static void wave_barrier() { __syncwarp(); }

  // Waits for the stream's earlier kernels; see entry.cuh. Before this call, a kernel may read only what was
  // written before the previous kernel started.
  REGARD_DEVICE static void wait_for_earlier_kernels([[maybe_unused]] bool lets_next_start = true) {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
    if (lets_next_start) asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
  }

  // Lets the next kernel start. A kernel may call this before its own wait only if the next kernel reads
  // nothing until it has waited too.
  REGARD_DEVICE static void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
  }

  // These four are wave operations.
  REGARD_DEVICE static uint32_t shuffle(uint32_t value, int lane) { return __shfl_sync(~0U, value, lane); }
  REGARD_DEVICE static uint32_t shuffle_xor(uint32_t value, int bits) {
    return __shfl_xor_sync(~0U, value, bits);
  }
  REGARD_DEVICE static LaneMask ballot(bool vote) { return __ballot_sync(~0U, vote); }
  REGARD_DEVICE static bool any(bool vote) { return __any_sync(~0U, vote) != 0; }

  // The lowest lane in `lanes`, which must not be 0.
  REGARD_DEVICE static int lowest(LaneMask lanes) { return __ffs(static_cast<int>(lanes)) - 1; }

  // ---- Memory ----

  template <class T>
  REGARD_DEVICE static T load(const T* from) {
    return *from;
  }
  template <class T>
  REGARD_DEVICE static void store(T* to, T value) {
    *to = value;
  }

  REGARD_DEVICE static void atomic_add(float* to, float value) {
    asm volatile("red.global.add.f32 [%0], %1;" ::"l"(to), "f"(value));
  }
  REGARD_DEVICE static void atomic_add(uint64_t* to, uint64_t value) {
    asm volatile("red.global.add.u64 [%0], %1;" ::"l"(to), "l"(value));
  }
  // These return what was there before.
  REGARD_DEVICE static int32_t atomic_max(int32_t* to, int32_t value) { return atomicMax(to, value); }
  REGARD_DEVICE static uint64_t compare_and_swap(uint64_t* to, uint64_t expected, uint64_t value) {
    return atomicCAS(reinterpret_cast<unsigned long long*>(to), expected, value);
  }

  // T is one, two or four words.
  template <class T>
  REGARD_DEVICE static T load_shared(arch::SharedAddress from) {
    return *reinterpret_cast<const T*>(shared() + from);
  }
  template <class T>
  REGARD_DEVICE static void store_shared(arch::SharedAddress to, T value) {
    *reinterpret_cast<T*>(shared() + to) = value;
  }

  // Starts to copy 16 aligned bytes. If they are not `present`, this writes zeros and never reads `from`.
  REGARD_DEVICE static void copy_async(arch::SharedAddress to, const void* from, bool present = true) {
    asm volatile(
        "{ .reg .pred absent; setp.eq.u32 absent, %2, 0;"
        "  cp.async.cg.shared.global.L2::128B [%0], [%1], 16, absent; }" ::"r"(absolute(to)),
        "l"(from), "r"(static_cast<uint32_t>(present)));
  }
  // Closes this lane's group of copies.
  REGARD_DEVICE static void commit_copies() { asm volatile("cp.async.commit_group;"); }
  // Waits for all of this lane's groups but the `Latest` newest. Other lanes see the data after a barrier.
  template <int Latest = 0>
  REGARD_DEVICE static void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(Latest) : "memory");
  }

  // ---- Products of fragments, with T Float16 or BFloat16. All are wave operations. ----

  // The operands of a product, whose layout is opaque to kernels.
  struct Left {
    uint32_t word[4];
  };
  struct Right {
    uint32_t word[4];
  };

  // The depth of the product runs along the columns of `from`.
  REGARD_DEVICE static Left load_left(arch::SharedFragment from) {
    return load_matrices<Left, false>(down_first(from));
  }
  REGARD_DEVICE static Right load_right(arch::SharedFragment from) {
    return load_matrices<Right, false>(across_first(from));
  }
  // The depth runs down the rows.
  REGARD_DEVICE static Left load_left_transposed(arch::SharedFragment from) {
    return load_matrices<Left, true>(across_first(from));
  }
  REGARD_DEVICE static Right load_right_transposed(arch::SharedFragment from) {
    return load_matrices<Right, true>(down_first(from));
  }

  // Rounds sums into the left operand of another product, whose depth is the sums' columns.
  template <class T>
  REGARD_DEVICE static Left to_left(const Sums& sums) {
    const auto& at = sums.at;
    return {{pack<T>(at[0][0], at[0][1]), pack<T>(at[1][0], at[1][1]), pack<T>(at[0][2], at[0][3]),
             pack<T>(at[1][2], at[1][3])}};
  }

  // For an operand loaded with two e4m3 values in each 16-bit element: widens the first or second to Float16.
  REGARD_DEVICE static Right widen_bytes(Right pairs, int byte) {
    REGARD_UNROLL
    for (uint32_t& word : pairs.word) word = widen_pair(__byte_perm(word, 0, 0x3120), byte);
    return pairs;
  }

  template <class T>
  REGARD_DEVICE static void store_fragment(arch::SharedFragment to, const Sums& sums) {
    const Left packed = to_left<T>(sums);
    REGARD_UNROLL
    for (int n = 0; n < 4; ++n) {
      store_shared(to.at(Layout::first_row(lane()), Layout::first_column(lane()) + n / 2 * 8) +
                       n % 2 * 8 * arch::SharedFragment::row_bytes,
                   packed.word[n]);
    }
  }

  // sums += left * right
  template <class T>
  REGARD_DEVICE static void multiply(Sums& sums, const Left& left, const Right& right) {
#define REGARD_MMA(type)                                                                                    \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                                       \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                       \
               : "+f"(sums.at[0][c]), "+f"(sums.at[0][c + 1]), "+f"(sums.at[1][c]), "+f"(sums.at[1][c + 1]) \
               : "r"(left.word[0]), "r"(left.word[1]), "r"(left.word[2]), "r"(left.word[3]),                \
                 "r"(right.word[c]), "r"(right.word[c + 1]))
    REGARD_UNROLL
    for (int c = 0; c < 4; c += 2) {
      if constexpr (std::is_same_v<T, Float16>) {
        REGARD_MMA("f16");
      } else {
        REGARD_MMA("bf16");
      }
    }
#undef REGARD_MMA
  }

  // ---- Arithmetic ----

  // Rounds to nearest even.
  template <class T>
  REGARD_DEVICE static uint32_t pack(float low, float high) {
    return pack_pair<T>(low, high);
  }

  REGARD_DEVICE static float widen(BFloat16 value) { return value.value(); }
  REGARD_DEVICE static float widen(Float16 value) {
    float wide = 0;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
    return wide;
  }

  // Widens the two e4m3 values in one half of a word to two Float16.
  REGARD_DEVICE static uint32_t widen_pair(uint32_t word, int half) {
#if __CUDA_ARCH__ >= 890
    // Taking the half by mov costs no instruction, where a shift would cost one.
    uint16_t halves[2];
    asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(word));
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(word) : "h"(half == 0 ? halves[0] : halves[1]));
#else
    constexpr uint32_t units = 0x5C005C00;  // Float8::float16_unit, twice
    word = Float8::to_float16(__byte_perm(word, 0, half == 0 ? 0x1404 : 0x3424), 0x10001U);
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(word) : "r"(units));
#endif
    return word;
  }

  // Rounded, and never fused with an addition.
  REGARD_DEVICE static float product(float a, float b) { return __fmul_rn(a, b); }

  // These three are good to about two units in the last place, and may flush subnormal numbers to 0.
  REGARD_DEVICE static float exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }
  REGARD_DEVICE static float reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }
  REGARD_DEVICE static float log(float x) { return logf(x); }

 private:
  REGARD_DEVICE static char* shared() {
    extern __shared__ __align__(128) char block_memory[];
    return block_memory;
  }

  REGARD_DEVICE static uint32_t absolute(arch::SharedAddress address) {
    return static_cast<uint32_t>(__cvta_generic_to_shared(shared())) + address;
  }

  // For ldmatrix, each lane gives the address of one row of an 8 by 8 quarter. The quarters have two orders.
  REGARD_DEVICE static arch::SharedAddress down_first(arch::SharedFragment from) {
    return from.at(lane() & 15, lane() >> 4 << 3);
  }
  REGARD_DEVICE static arch::SharedAddress across_first(arch::SharedFragment from) {
    return from.at((lane() & 7) + (lane() >> 4 << 3), lane() & 8);
  }

  template <class Operand, bool Transposed>
  REGARD_DEVICE static Operand load_matrices(arch::SharedAddress row) {
    Operand operand;
#define REGARD_LDMATRIX(order)                                                                              \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" order ".shared.b16 {%0, %1, %2, %3}, [%4];"                  \
               : "=r"(operand.word[0]), "=r"(operand.word[1]), "=r"(operand.word[2]), "=r"(operand.word[3]) \
               : "r"(absolute(row)))
    if constexpr (Transposed) {
      REGARD_LDMATRIX(".trans");
    } else {
      REGARD_LDMATRIX("");
    }
#undef REGARD_LDMATRIX
    return operand;
  }
};

}  // namespace regard::cuda
