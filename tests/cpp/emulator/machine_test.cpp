// The emulator computes what a GPU would, and catches the faults that a GPU would let pass.
#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <string>

#include "arch/emu/entry.hpp"
#include "base/error.hpp"

namespace regard {
namespace {

using Arch = arch::Target;
using arch::side;

constexpr int threads = 2 * Arch::wave_size;
constexpr int shared_bytes = 4096;

enum class Flaw : uint8_t {
  none,
  no_barrier_before_reading,
  no_barrier_before_reuse,
  only_a_wave_barrier,
  no_wait,
  read_past_the_end,
  write_past_the_end,
  write_to_the_input,
  misaligned_copy,
  outside_shared_memory,
  divergent_shuffle,
  divergent_barrier,
};

struct TwoWaves {
  static constexpr int waves = 2;
};

// Reverses an array of chunks through shared memory.
struct Reverse : TwoWaves {
  struct Params {
    arch::Chunk* from;
    arch::Chunk* to;
    Flaw flaw;
  };

  static void run(const Params& params, int64_t /*block*/) {
    const auto has = [&](Flaw flaw) { return params.flaw == flaw ? 1 : 0; };
    const int thread = Arch::thread();
    const arch::SharedAddress mine = thread * arch::Chunk::bytes;
    const auto* source = reinterpret_cast<const char*>(params.from + thread + has(Flaw::read_past_the_end));
    Arch::copy_async(mine + has(Flaw::outside_shared_memory) * shared_bytes,
                     source + has(Flaw::misaligned_copy));
    Arch::commit_copies();
    if (has(Flaw::no_wait) == 0) Arch::wait_for_copies();
    if (has(Flaw::divergent_shuffle) * thread == 1) Arch::shuffle(0, 0);
    if (has(Flaw::divergent_barrier) * Arch::wave() == 1) return;
    if (has(Flaw::only_a_wave_barrier) == 1) {
      Arch::wave_barrier();
    } else if (has(Flaw::no_barrier_before_reading) == 0) {
      Arch::barrier();
    }
    const auto chunk = Arch::load_shared<arch::Chunk>((threads - 1 - thread) * arch::Chunk::bytes);
    Arch::store((has(Flaw::write_to_the_input) == 1 ? params.from : params.to) + thread +
                    has(Flaw::write_past_the_end),
                chunk);
    if (has(Flaw::no_barrier_before_reuse) == 0) Arch::barrier();
    Arch::wait_for_copies();
    Arch::store_shared(mine, chunk);
  }
};
REGARD_KERNEL(reverse, Reverse);

using Matrix = std::array<float, emu::fragment_size>;

// (a * transpose(b)) * b, once with the left operand from shared memory and once from sums.
struct Multiply {
  static constexpr int waves = 1;
  struct Params {
    const float* a;
    const float* b;
    float* product;
  };

  template <class Action>
  static void for_each_element(Arch::Sums& sums, Action action) {
    using Layout = Arch::Layout;
    for (int r = 0; r < Layout::rows; ++r) {
      for (int c = 0; c < Layout::columns; ++c) {
        action(sums.at[r][c], (Layout::first_row(Arch::lane()) + Layout::row_step(r)) * side +
                                  Layout::first_column(Arch::lane()) + Layout::column_step(c));
      }
    }
  }

  static void run(const Params& params, int64_t /*block*/) {
    const arch::SharedMatrix<side, 64> shared{0};
    Arch::Sums sums{};
    for (const float* source : {params.a, params.b}) {
      for_each_element(sums, [&](float& value, int place) { value = Arch::load(source + place); });
      Arch::store_fragment<Float16>(shared.fragment(0, source == params.a ? 0 : side), sums);
    }
    Arch::wave_barrier();
    Arch::Sums first{};
    Arch::Sums second{};
    Arch::multiply<Float16>(first, Arch::load_left(shared.fragment(0, 0)),
                            Arch::load_right(shared.fragment(0, side)));
    Arch::multiply<Float16>(second, Arch::to_left<Float16>(first),
                            Arch::load_right_transposed(shared.fragment(0, side)));
    for_each_element(second, [&](float value, int place) { Arch::store(params.product + place, value); });
  }
};
REGARD_KERNEL(multiply, Multiply);

class Emulator : public testing::Test {
 protected:
  // The error's message, if there is one.
  std::string reverse(Flaw flaw) {
    for (uint32_t n = 0; n < threads; ++n) from_[n] = {{n, n, n, n}};
    launcher_.allow(from_.data(), threads * sizeof(arch::Chunk), false);
    launcher_.allow(to_.data(), threads * sizeof(arch::Chunk), true);
    try {
      launcher_.launch("reverse", {2, Reverse::waves, shared_bytes},
                       Reverse::Params{from_.data(), to_.data(), flaw});
    } catch (const StatusError& error) {
      return error.what();
    }
    return "";
  }

  void expect_fault(Flaw flaw, const char* words) {
    const std::string message = reverse(flaw);
    EXPECT_NE(message.find(words), std::string::npos) << message;
  }

  emu::Launcher launcher_{Arch::Layout::name, {.wave_size = Arch::wave_size, .shared_bytes = shared_bytes}};
  std::array<arch::Chunk, threads + 1> from_{}, to_{};
};

TEST_F(Emulator, RunsASoundKernel) {
  ASSERT_EQ(reverse(Flaw::none), "");
  for (uint32_t n = 0; n < threads; ++n) EXPECT_EQ(to_[n].word[3], threads - 1 - n);
}

TEST_F(Emulator, CatchesMissingBarriers) {
  expect_fault(Flaw::no_barrier_before_reading, "a missing barrier");
  expect_fault(Flaw::no_barrier_before_reuse, "a missing barrier");
  expect_fault(Flaw::only_a_wave_barrier, "a missing barrier");
}

TEST_F(Emulator, CatchesStrayAccesses) {
  expect_fault(Flaw::read_past_the_end, "a stray read");
  expect_fault(Flaw::write_past_the_end, "a stray write");
  expect_fault(Flaw::write_to_the_input, "a stray write");
  expect_fault(Flaw::outside_shared_memory, "outside shared memory");
  expect_fault(Flaw::misaligned_copy, "misaligned");
}

TEST_F(Emulator, CatchesDivergence) {
  expect_fault(Flaw::divergent_shuffle, "some lanes never reach");
  expect_fault(Flaw::divergent_barrier, "some waves never reach");
}

TEST_F(Emulator, ACopyIsNaNUntilItsWait) {
  ASSERT_EQ(reverse(Flaw::no_wait), "");
  for (int n = 0; n < threads; ++n) EXPECT_TRUE(std::isnan(bits_as<float>(to_[n].word[0])));
}

TEST_F(Emulator, MultipliesFragments) {
  Matrix a{};
  Matrix b{};
  Matrix product{};
  for (int n = 0; n < emu::fragment_size; ++n) {
    a[n] = static_cast<float>(n * n % 7 - 3);
    b[n] = static_cast<float>(n * n * n % 11 - 5);
  }
  for (Matrix* matrix : {&a, &b, &product}) launcher_.allow(matrix, sizeof(Matrix), matrix == &product);
  launcher_.launch("multiply", {1, 1, shared_bytes}, Multiply::Params{a.data(), b.data(), product.data()});
  for (int n = 0; n < emu::fragment_size; ++n) {
    float expected = 0;
    for (int j = 0; j < side; ++j) {
      for (int k = 0; k < side; ++k)
        expected += a[n / side * side + k] * b[j * side + k] * b[j * side + n % side];
    }
    EXPECT_EQ(product[n], expected);
  }
}

}  // namespace
}  // namespace regard
