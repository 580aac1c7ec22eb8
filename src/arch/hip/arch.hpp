// The Arch of AMD GPUs; arch/cuda/arch.cuh describes the operations. It uses only the compiler's builtins,
// so building it needs clang but no part of ROCm.
#pragma once

#include <type_traits>

#include "arch/hip/elementary.hpp"
#include "arch/hip/fragments.hpp"

namespace regard::hip {

template <class T, int Count>
using Vector = T __attribute__((ext_vector_type(Count)));

// `copy_async` reads this in place of an absent chunk, so that a tile's loads need no branches. It must not
// be const, or the compiler would fold the load and bring the branch back.
__attribute__((device, used)) inline arch::Chunk zero_chunk{};

struct Lanes {
  using Layout = Generation;
  static constexpr int wave_size = Layout::wave_size;
  using LaneMask = std::conditional_t<wave_size == 64, uint64_t, uint32_t>;

  // ---- Lanes, waves and blocks ----

  REGARD_DEVICE static int thread() {
    uint32_t index = __builtin_amdgcn_workitem_id_x();
#ifndef REGARD_CDNA
    // This hides the value from the compiler, which would otherwise hoist addresses out of every loop. RDNA
    // has no registers to spare for them.
    asm("" : "+v"(index));
    __builtin_assume(index < 1024);
#endif
    return static_cast<int>(index);
  }
  REGARD_DEVICE static int lane() { return thread() % wave_size; }
  // readfirstlane puts it in a scalar register, and so all that is computed from it too.
  REGARD_DEVICE static int wave() {
    return __builtin_amdgcn_readfirstlane(__builtin_amdgcn_workitem_id_x() / wave_size);
  }

  REGARD_DEVICE static void barrier() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
  }
  REGARD_DEVICE static void wait_for_earlier_kernels(bool /*lets_next_start*/ = true) {}  // none starts early
  REGARD_DEVICE static void let_next_kernel_start() {}

  REGARD_DEVICE static void wave_barrier() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
    __builtin_amdgcn_wave_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
  }

  REGARD_DEVICE static uint32_t shuffle(uint32_t value, int lane) {
    return __builtin_amdgcn_ds_bpermute(lane * 4, static_cast<int>(value));
  }
  REGARD_DEVICE static uint32_t shuffle_xor(uint32_t value, int bits) {
#ifndef REGARD_CDNA
    if (bits == 16) return __builtin_amdgcn_permlanex16(value, value, 0x76543210, 0xFEDCBA98, false, false);
#endif
    return shuffle(value, lane() ^ bits);
  }
  REGARD_DEVICE static LaneMask ballot(bool vote) {
#ifdef REGARD_CDNA
    return __builtin_amdgcn_ballot_w64(vote);
#else
    return __builtin_amdgcn_ballot_w32(vote);
#endif
  }
  REGARD_DEVICE static bool any(bool vote) { return ballot(vote) != 0; }
  REGARD_DEVICE static int lowest(LaneMask lanes) { return __builtin_ctzll(lanes); }

  // ---- Memory ----

  template <class T>
  REGARD_DEVICE static T load(const T* from) {
    return *from;
  }
  template <class T>
  REGARD_DEVICE static void store(T* to, T value) {
    *to = value;
  }

  template <class T>
  REGARD_DEVICE static void atomic_add(T* to, T value) {
    __hip_atomic_fetch_add(to, value, __ATOMIC_RELAXED, whole_device);
  }
  REGARD_DEVICE static int32_t atomic_max(int32_t* to, int32_t value) {
    return __hip_atomic_fetch_max(to, value, __ATOMIC_RELAXED, whole_device);
  }
  REGARD_DEVICE static uint64_t compare_and_swap(uint64_t* to, uint64_t expected, uint64_t value) {
    __hip_atomic_compare_exchange_strong(to, &expected, value, __ATOMIC_RELAXED, __ATOMIC_RELAXED,
                                         whole_device);
    return expected;
  }

  template <class T>
  REGARD_DEVICE static T load_shared(arch::SharedAddress from) {
    return bits_as<T>(*reinterpret_cast<const Bits<T>*>(shared() + from));
  }
  template <class T>
  REGARD_DEVICE static void store_shared(arch::SharedAddress to, T value) {
    *reinterpret_cast<Bits<T>*>(shared() + to) = bits_as<Bits<T>>(value);
  }

  // Copies pass through registers, and have landed when this returns.
  REGARD_DEVICE static void copy_async(arch::SharedAddress to, const void* from, bool present = true) {
    store_shared(to, load(static_cast<const Bits<arch::Chunk>*>(present ? from : &zero_chunk)));
  }
  REGARD_DEVICE static void commit_copies() {}
  template <int Latest = 0>
  REGARD_DEVICE static void wait_for_copies() {}

  // ---- Arithmetic ----

  using Elementary = hip::Elementary;

  template <class T>
  REGARD_DEVICE static uint32_t pack(float low, float high) {
    using Half = std::conditional_t<std::is_same_v<T, Float16>, _Float16, __bf16>;
    return bits_as<uint32_t>(__builtin_convertvector(Vector<float, 2>{low, high}, Vector<Half, 2>));
  }

  REGARD_DEVICE static float widen(BFloat16 value) { return value.value(); }
  REGARD_DEVICE static float widen(Float16 value) { return bits_as<_Float16>(value); }
  REGARD_DEVICE static uint32_t widen_pair(uint32_t word, int half) {
    const auto pair = bits_as<Vector<_Float16, 2>>(Float8::to_float16_pair(word, 2 * half, 2 * half + 1));
    return bits_as<uint32_t>(pair * static_cast<_Float16>(Float8::float16_unit));
  }

  REGARD_DEVICE static float product(float a, float b) {
#pragma clang fp contract(off)
    return a * b;
  }

  REGARD_DEVICE static float exp2(float x) { return __builtin_amdgcn_exp2f(x); }
  REGARD_DEVICE static float reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }
  REGARD_DEVICE static float log(float x) { return __builtin_logf(x); }

 protected:
  using Operand = Packed<Layout::depth>;

  template <class T>
  REGARD_DEVICE static void matrix_instruction(arch::Sums<Layout>& d, const Operand& a, const Operand& b) {
#if defined(REGARD_CDNA)
#define REGARD_F16(a, b, c) __builtin_amdgcn_mfma_f32_16x16x16f16(a, b, c, 0, 0, 0)
#define REGARD_BF16(a, b, c) __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(a, b, c, 0, 0, 0)
#elif defined(REGARD_RDNA3)
#define REGARD_F16 __builtin_amdgcn_wmma_f32_16x16x16_f16_w32
#define REGARD_BF16 __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32
#else
#define REGARD_F16 __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12
#define REGARD_BF16 __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12
#endif
    auto sums = bits_as<Vector<float, Layout::columns>>(d);
    if constexpr (std::is_same_v<T, Float16>) {
      using Halves = Vector<_Float16, Layout::depth>;
      sums = REGARD_F16(bits_as<Halves>(a), bits_as<Halves>(b), sums);
    } else {
      using Halves = Vector<short, Layout::depth>;
      sums = REGARD_BF16(bits_as<Halves>(a), bits_as<Halves>(b), sums);
    }
#ifndef REGARD_CDNA
    // This pins the product in place. Without it the compiler loads many operands early, multiplies late, and
    // spills in between.
    asm volatile("" : "+v"(sums));
#endif
    d = bits_as<arch::Sums<Layout>>(sums);
#undef REGARD_F16
#undef REGARD_BF16
  }

 private:
  static constexpr int whole_device = __HIP_MEMORY_SCOPE_AGENT;

  // A type of T's size that one instruction moves.
  template <class T>
  using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, Vector<uint32_t, (sizeof(T) + 3) / 4>>;

  REGARD_DEVICE static char* shared() {
    extern __attribute__((shared, aligned(128))) char block_memory[];
    return block_memory;
  }
};

using Arch = WithFragments<Lanes>;

}  // namespace regard::hip
