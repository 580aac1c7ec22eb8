// What a GPU makes of bad index values, which the host never reads. The emulator fails any stray access.
#include <gtest/gtest.h>

#include <functional>
#include <span>

#include "capi/small_call.hpp"

namespace regard::test {
namespace {

class GpuCall : public SmallCall {
 public:
  GpuCall() { problem.backend = "tile"; }

  regard_status run(regard_operation operation) {
    const bool is_backward = operation == REGARD_BACKWARD;
    workspace_.resize(plan(problem, outputs, is_backward ? &gradients : nullptr).workspace_bytes);
    execution.workspace = workspace_.data();
    execution.workspace_bytes = workspace_.size();
    return is_backward ? backward() : forward();
  }

  void segment(Dims query_ids, Dims key_ids) {
    problem.segment_ids_q = indices({2, 3}, query_ids);
    problem.segment_ids_kv = indices({2, problem.k.shape[1]}, key_ids);
    problem.causal = true;
  }

 private:
  std::vector<std::byte> workspace_;
};

// Along the first axis.
std::span<const float> rows_of(const regard_tensor& tensor, int64_t begin, int64_t end) {
  const auto* values = static_cast<const float*>(tensor.data);
  return {values + begin * tensor.strides[0], values + end * tensor.strides[0]};
}

bool all_nan(std::span<const float> values) {
  return std::ranges::all_of(values, [](float value) { return std::isnan(value); });
}

regard_status pending_error() { return regard_take_pending_error({REGARD_DEVICE_CPU, 0}); }

using Change = std::function<void(GpuCall&)>;

// The first sequence must be as in the sound call, and the second NaN.
void expect_fault(const Change& sound, const Change& spoil, const char* message) {
  SCOPED_TRACE(message);
  GpuCall clean;
  GpuCall call;
  sound(clean);
  sound(call);
  spoil(call);
  const bool packed = call.problem.layout == REGARD_THD;
  const auto compare = [&](const regard_tensor& expected, const regard_tensor& found, int64_t first_tokens) {
    const int64_t first = packed ? first_tokens : 1;
    EXPECT_TRUE(std::ranges::equal(rows_of(found, 0, first), rows_of(expected, 0, first)));
    EXPECT_TRUE(all_nan(rows_of(found, first, found.shape[0])));
  };
  const auto run_both = [&](regard_operation operation) {
    ASSERT_EQ(clean.run(operation), REGARD_OK) << regard_last_error();
    ASSERT_EQ(call.run(operation), REGARD_OK) << regard_last_error();
    EXPECT_EQ(clean.run(operation), REGARD_INVALID_VALUE);
    EXPECT_TRUE(last_error_has(message)) << regard_last_error();
    EXPECT_EQ(pending_error(), REGARD_OK);
  };
  run_both(REGARD_FORWARD);
  compare(clean.outputs.out, call.outputs.out, 2);
  if (!packed) compare(clean.outputs.lse, call.outputs.lse, 0);
  if (call.problem.page_table.dtype != REGARD_ABSENT) return;
  run_both(REGARD_BACKWARD);
  compare(clean.gradients.dq, call.gradients.dq, 2);
  compare(clean.gradients.dk, call.gradients.dk, 7);
  compare(clean.gradients.dv, call.gradients.dv, 7);
}

TEST(BadIndices, Lengths) {
  const Change sound = [](GpuCall& c) {
    c.problem.seqlens_q = c.indices({2}, {2, 1});
    c.problem.seqlens_kv = c.indices({2}, {4, 3});
  };
  expect_fault(
      sound, [](GpuCall& c) { c.problem.seqlens_kv = c.indices({2}, {4, 6}); },
      "seqlens_kv holds 6 for sequence 1");
  expect_fault(
      sound, [](GpuCall& c) { c.problem.seqlens_q = c.indices({2}, {2, -1}); }, "seqlens_q holds -1");
  expect_fault(
      sound, [](GpuCall& c) { c.problem.seqlens_kv = c.indices({2}, {4, (int64_t{1} << 32) + 3}); },
      "or beyond");
}

TEST(BadIndices, OffsetsAndWhatMustCoverThem) {
  const Change sound = [](GpuCall& c) { c.pack(); };
  expect_fault(
      sound, [](GpuCall& c) { c.problem.cu_seqlens_q = c.indices({3}, {0, 2, 7}); },
      "cu_seqlens_q holds 7 for sequence 1");
  expect_fault(
      sound, [](GpuCall& c) { c.problem.cu_seqlens_kv = c.indices({3}, {0, 7, -1}); },
      "cu_seqlens_kv holds -1");

  const auto with_bias = [](int64_t queries) {
    return [=](GpuCall& c) {
      static const std::vector<float> zeros(6);
      c.pack();
      c.problem.bias = tensor(zeros.data(), REGARD_FLOAT32, {queries, 1});
    };
  };
  expect_fault(
      with_bias(4), [](GpuCall& c) { c.problem.bias.shape[0] = 3; },
      "sequence 1 has 4 tokens, but block_indices, bias");
  expect_fault(
      with_bias(4), [](GpuCall& c) { c.problem.bias.shape[0] = 6; }, "as long as all the packed tokens");
}

TEST(BadIndices, Pages) {
  const Change sound = [](GpuCall& c) { c.page(); };
  for (const int64_t page : {int64_t{-1}, int64_t{5}, (int64_t{1} << 32) + 2})
    expect_fault(
        sound, [=](GpuCall& c) { c.problem.page_table = c.indices({2, 2}, {4, 0, page, 1}); },
        "page_table holds");
  expect_fault(
      sound, [](GpuCall& c) { c.problem.seqlens_kv = c.indices({2}, {6, 9}); }, "seqlens_kv holds 9");
}

TEST(BadIndices, Segments) {
  const Change sound = [](GpuCall& c) { c.segment({1, 1, 2, 1, 2, 2}, {1, 1, 2, 2, 0, 1, 1, 2, 2, 2}); };
  expect_fault(
      sound, [](GpuCall& c) { c.problem.segment_ids_q = c.indices({2, 3}, {1, 1, 2, 1, 2, 1}); },
      "segment_ids_q starts a second run of id 1 in sequence 1");

  const Change positioned = [&](GpuCall& c) {
    sound(c);
    c.problem.segment_pos_q = c.problem.segment_ids_q;
    c.problem.segment_pos_kv = c.problem.segment_ids_kv;
  };
  expect_fault(
      positioned,
      [](GpuCall& c) { c.problem.segment_pos_q = c.indices({2, 3}, {1, 1, 2, 1, int64_t{1} << 40, 2}); },
      "segment_pos_q holds");

  const Change square = [](GpuCall& c) {
    c.problem.k = c.input({2, 3, 2, 8});
    c.problem.v = c.input({2, 3, 2, 6});
    c.gradients.dk = c.result({2, 3, 2, 8});
    c.gradients.dv = c.result({2, 3, 2, 6});
    c.segment({1, 1, 0, 1, 1, 1}, {1, 1, 0, 1, 1, 1});
  };
  expect_fault(
      square, [](GpuCall& c) { c.problem.segment_ids_kv = c.indices({2, 3}, {1, 1, 0, 1, 1, 0}); },
      "only segment_ids_kv has padding");
}

TEST(BadIndices, ReachTheGradientsThatSequencesShare) {
  GpuCall call;
  call.problem.sinks = call.input({4});
  call.problem.bias = call.input({3, 5});
  call.gradients.dsinks = call.result({4});
  call.gradients.dbias = call.result({3, 5});
  ASSERT_EQ(call.run(REGARD_FORWARD), REGARD_OK);
  call.problem.seqlens_kv = call.indices({2}, {5, -1});
  ASSERT_EQ(call.run(REGARD_BACKWARD), REGARD_OK);
  EXPECT_TRUE(all_nan(rows_of(call.gradients.dsinks, 0, 4)));
  EXPECT_TRUE(all_nan(rows_of(call.gradients.dbias, 0, 3)));
  EXPECT_EQ(pending_error(), REGARD_INVALID_VALUE);
}

TEST(BadIndices, NoWrongOffsetGivesAFiniteWrongRow) {
  const Dims offsets{0, 1, 2, 2, 4, 5, 6};
  const auto packed = [&](GpuCall& c) {
    c.pack();
    c.problem.cu_seqlens_q = c.indices({7}, offsets);
    c.problem.cu_seqlens_kv = c.indices({7}, {0, 2, 3, 5, 6, 8, 10});
  };
  GpuCall clean;
  packed(clean);
  ASSERT_EQ(clean.run(REGARD_FORWARD), REGARD_OK);
  for (int place = 0; place < 7; ++place) {
    for (int64_t value = -1; value <= 7; ++value) {
      GpuCall call;
      packed(call);
      const std::span spoilt(static_cast<int64_t*>(call.problem.cu_seqlens_q.data), offsets.size());
      spoilt[place] = value;
      const bool in_range = value >= 0 && value <= 6;
      if (in_range && std::ranges::is_sorted(spoilt)) continue;
      ASSERT_EQ(call.run(REGARD_FORWARD), REGARD_OK) << regard_last_error();
      EXPECT_EQ(pending_error(), REGARD_INVALID_VALUE);
      for (int64_t row = 0; row < 6; ++row) {
        const auto found = rows_of(call.outputs.out, row, row + 1);
        const bool right = std::ranges::equal(found, rows_of(clean.outputs.out, row, row + 1));
        const bool beside =
            row >= offsets.begin()[std::max(place - 1, 0)] && row < offsets.begin()[std::min(place + 1, 6)];
        // An offset that is out of order could as well be the other's fault, so it spoils the rows between
        // them.
        EXPECT_TRUE(right || (all_nan(found) && (beside || in_range)))
            << place << " = " << value << ", row " << row;
      }
    }
  }
}

TEST(BadIndices, OffsetsMustNotChangeUnderAReusedWorkList) {
  GpuCall call;
  call.pack();
  ASSERT_EQ(call.run(REGARD_FORWARD), REGARD_OK);
  const auto out = rows_of(call.outputs.out, 0, 6);
  const std::vector<float> first(out.begin(), out.end());
  std::fill_n(static_cast<float*>(call.outputs.out.data), out.size(), 0.0F);
  call.execution.reuses_work_list = true;
  ASSERT_EQ(call.run(REGARD_FORWARD), REGARD_OK);
  EXPECT_TRUE(std::ranges::equal(out, first));
  call.problem.cu_seqlens_q = call.indices({3}, {0, 3, 6});
  ASSERT_EQ(call.run(REGARD_FORWARD), REGARD_OK);
  EXPECT_TRUE(all_nan(out));
  EXPECT_EQ(pending_error(), REGARD_INVALID_VALUE);
}

TEST(BadIndices, AreAnErrorAtOnceOnRequest) {
  GpuCall call;
  call.page();
  call.problem.page_table.data = static_cast<int64_t*>(call.problem.page_table.data) + 2;
  call.problem.page_table.strides[0] = -2;  // the rows swap, and the longer sequence meets the unused entry
  const ScopedVariable variable("REGARD_CHECK", "1");
  EXPECT_EQ(call.run(REGARD_FORWARD), REGARD_INVALID_VALUE);
  EXPECT_TRUE(last_error_has("page_table[0, 1] is -1"));
  EXPECT_TRUE(call.wrote_nothing());
}

}  // namespace
}  // namespace regard::test
