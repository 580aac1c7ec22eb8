// The Arch of the emulator, for any layout of sums. arch/cuda/arch.cuh describes the operations.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "arch/emu/machine.hpp"

namespace regard::emu {

template <class SumsLayout>
struct Arch {
  using Layout = SumsLayout;
  using Sums = arch::Sums<Layout>;
  using LaneMask = std::conditional_t<(Layout::wave_size > 32), uint64_t, uint32_t>;
  static constexpr int wave_size = Layout::wave_size;

  static int thread() { return lane::thread(); }
  static int lane() { return thread() % wave_size; }
  static int wave() { return thread() / wave_size; }

  static void barrier() { lane::barrier(); }
  static void wave_barrier() { lane::wave_barrier(); }
  static void wait_for_earlier_kernels(bool /*lets_next_start*/ = true) {}
  static void let_next_kernel_start() {}

  static uint32_t shuffle(uint32_t value, int lane) { return lane::exchange(value)[lane % wave_size]; }
  static uint32_t shuffle_xor(uint32_t value, int bits) { return shuffle(value, lane() ^ bits); }
  static LaneMask ballot(bool vote) {
    const uint32_t* votes = lane::exchange(vote ? 1 : 0);
    LaneMask lanes = 0;
    for (int n = 0; n < wave_size; ++n) lanes |= LaneMask{votes[n]} << n;
    return lanes;
  }
  static bool any(bool vote) { return ballot(vote) != 0; }
  static int lowest(LaneMask lanes) { return std::countr_zero(lanes); }

  template <class T>
  static T load(const T* from) {
    lane::check_global(from, sizeof(T), alignof(T), false);
    T value;
    __builtin_memcpy(&value, from, sizeof(T));
    return value;
  }
  template <class T>
  static void store(T* to, T value) {
    lane::check_global(to, sizeof(T), alignof(T), true);
    __builtin_memcpy(to, &value, sizeof(T));
  }

  template <class T>
  static void atomic_add(T* to, T value) {
    store(to, load(to) + value);
  }
  static int32_t atomic_max(int32_t* to, int32_t value) { return replace(to, greater(load(to), value)); }
  static uint64_t compare_and_swap(uint64_t* to, uint64_t expected, uint64_t value) {
    return replace(to, load(to) == expected ? value : *to);
  }

  template <class T>
  static T load_shared(arch::SharedAddress from) {
    T value;
    lane::read_shared(from, &value, sizeof(T));
    return value;
  }
  template <class T>
  static void store_shared(arch::SharedAddress to, T value) {
    static_assert(sizeof(T) % sizeof(uint32_t) == 0);
    lane::write_shared(to, &value, sizeof(T));
  }

  static void copy_async(arch::SharedAddress to, const void* from, bool present = true) {
    lane::copy_async(to, present ? from : nullptr);
  }
  static void commit_copies() { lane::commit_copies(); }
  template <int Latest = 0>
  static void wait_for_copies() {
    lane::wait_for_copies(Latest);
  }

  struct Left : Operand {};
  struct Right : Operand {};

  static Left load_left(arch::SharedFragment from) { return {load_operand(from, by_rows)}; }
  static Right load_right(arch::SharedFragment from) { return {load_operand(from, by_columns)}; }
  static Left load_left_transposed(arch::SharedFragment from) { return {load_operand(from, by_columns)}; }
  static Right load_right_transposed(arch::SharedFragment from) { return {load_operand(from, by_rows)}; }

  template <class T>
  __attribute__((noinline)) static Left to_left(const Sums& sums) {
    Left left{{{}, &as_sums}};
    for (int n = 0; n < share; ++n) {
      left.elements[n] = T::from(sums.at[n / Layout::columns][n % Layout::columns]).bits;
    }
    return left;
  }

  __attribute__((noinline)) static Right widen_bytes(Right pairs, int byte) {
    for (uint16_t& pair : pairs.elements) pair = static_cast<uint16_t>(widen_pair(pair, 0) >> 16 * byte);
    return pairs;
  }

  template <class T>
  __attribute__((noinline)) static void store_fragment(arch::SharedFragment to, const Sums& sums) {
    const Left mine = to_left<T>(sums);
    const int first = lane() * share;
    Operand row{};
    for (int n = 0; n < share; ++n) {
      const uint32_t* offered = lane::exchange(mine.elements[n]);
      for (int other = 0; other < wave_size; ++other) {
        const int place = as_sums[other * share + n] - first;
        if (place >= 0 && place < share) row.elements[place] = static_cast<uint16_t>(offered[other]);
      }
    }
    lane::write_shared(to.at(first / arch::side, first % arch::side), row.elements.data(), share_bytes);
  }

  template <class T>
  static void multiply(Sums& sums, const Left& left, const Right& right) {
    lane::multiply({&sums.at[0][0], &left, &right}, T::dtype, as_sums);
  }

  template <class T>
  __attribute__((noinline)) static uint32_t pack(float low, float high) {
    return T::from(low).bits | uint32_t{T::from(high).bits} << 16;
  }
  template <class T>
  static float widen(T value) {
    return value.value();
  }
  __attribute__((noinline)) static uint32_t widen_pair(uint32_t word, int half) {
    const auto value = [&](int byte) { return Float8{static_cast<uint8_t>(word >> 8 * byte)}.value(); };
    return pack<Float16>(value(2 * half), value(2 * half + 1));
  }

  static float product(float a, float b) { return a * b; }
  static float exp2(float x) { return x < -126 ? 0 : std::exp2(x); }
  static float reciprocal(float x) { return 1 / x; }
  static float log(float x) { return std::log(x); }

 private:
  static constexpr int share = fragment_size / wave_size;
  static constexpr size_t share_bytes = share * sizeof(uint16_t);

  static constexpr Places by_rows = places([](int n) { return n; });
  static constexpr Places by_columns =
      places([](int n) { return n % arch::side * arch::side + n / arch::side; });
  static constexpr Places as_sums = places([](int n) {
    const int row = Layout::first_row(n / share) + Layout::row_step(n % share / Layout::columns);
    return row * arch::side + Layout::first_column(n / share) + Layout::column_step(n % Layout::columns);
  });

  template <class T>
  static T replace(T* to, T value) {
    const T before = load(to);
    store(to, value);
    return before;
  }

  __attribute__((noinline)) static Operand load_operand(arch::SharedFragment from, const Places& order) {
    const int first = lane() * share;
    Operand operand{{}, &order};
    lane::read_shared(from.at(first / arch::side, first % arch::side), operand.elements.data(), share_bytes);
    return operand;
  }
};

}  // namespace regard::emu
