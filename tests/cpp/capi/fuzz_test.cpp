// Legal calls with a few fields spoiled at random. Each must give a result or an error. Every tensor lies
// in an allocation of exactly its span, so AddressSanitizer sees any access outside it.
#include <gtest/gtest.h>

#include <cstring>
#include <map>
#include <random>

#include "base/dtype.hpp"
#include "capi/small_call.hpp"

namespace regard::test {
namespace {

class Fuzzer : public SmallCall {
 public:
  explicit Fuzzer(uint32_t seed) : random_(seed) {
    add_options();
    for (uint32_t spoiled = below(3); spoiled > 0; --spoiled)
      below(3) > 0 ? spoil(*pick(tensors())) : spoil_option();
  }

  // Gives each tensor memory of its own, where all are small enough to run.
  bool allocate() {
    return std::ranges::all_of(tensors(), [&](regard_tensor* tensor) { return allocate(*tensor); });
  }

 private:
  uint32_t below(size_t count) { return random_() % count; }
  bool sometimes() { return below(4) == 0; }

  template <class T>
  T pick(const std::vector<T>& values) {
    return values[below(values.size())];
  }

  int64_t odd_number() {
    return pick<int64_t>(
        {0, 0, 1, 1, 2, 3, 7, -1, -3, 513, INT32_MAX, INT32_MIN, 1LL << 31, INT64_MAX, INT64_MIN});
  }
  double odd_real() { return pick<double>({0, 1, -1, 0.5, 1e-50, 1e38, 1e50, INFINITY, NAN}); }

  std::vector<regard_tensor*> tensors() {
    regard_problem& p = problem;
    return {&p.q,
            &p.k,
            &p.v,
            &p.mask,
            &p.bias,
            &p.alibi_slopes,
            &p.sinks,
            &p.seqlens_q,
            &p.seqlens_kv,
            &p.cu_seqlens_q,
            &p.cu_seqlens_kv,
            &p.segment_ids_q,
            &p.segment_ids_kv,
            &p.segment_pos_q,
            &p.segment_pos_kv,
            &p.page_table,
            &p.rng_state,
            &p.block_indices,
            &p.block_mask_indices,
            &p.block_masks,
            &p.relative_bias,
            &p.score_floats,
            &p.score_integers,
            &outputs.out,
            &outputs.lse,
            &outputs.stats,
            &gradients.dout,
            &gradients.dlse,
            &gradients.dq,
            &gradients.dk,
            &gradients.dv,
            &gradients.dbias,
            &gradients.dsinks,
            &gradients.drelative_bias,
            &gradients.dscore_floats};
  }

  void add_options() {
    if (sometimes()) pack();
    if (sometimes()) page();
    const bool packed = problem.layout == REGARD_THD;
    const int64_t queries = packed ? 4 : 3;
    const int64_t keys = problem.page_table.dtype != REGARD_ABSENT ? 8 : packed ? 7 : 5;
    problem.causal = sometimes();
    problem.deterministic = sometimes();
    problem.dropout_p = sometimes() ? 0.5 : 0;
    if (sometimes())
      gradients.dbias = problem.bias = input({pick<int64_t>({1, 4}), pick<int64_t>({1, queries}), keys});
    if (sometimes()) gradients.dsinks = problem.sinks = input({4});
    if (sometimes()) gradients.dlse = outputs.lse;
    if (sometimes()) problem.mask = tensor(nullptr, REGARD_BOOL, {2, 1, queries, keys});
    if (sometimes()) problem.alibi_slopes = input({2, 4});
    if (sometimes()) problem.seqlens_q = indices({2}, {2, 1});
    if (sometimes()) problem.rng_state = indices({2}, {5, 6});
    add_patterns(packed ? 6 : 3, keys == 7 ? 10 : keys);
    if (!sometimes()) return;
    problem.segment_ids_q = tensor(nullptr, REGARD_INT32, {2, queries});
    problem.segment_ids_kv = tensor(nullptr, REGARD_INT32, {2, keys});
    if (sometimes()) return;
    problem.segment_pos_q = problem.segment_ids_q;
    problem.segment_pos_kv = problem.segment_ids_kv;
  }

  void add_patterns(int64_t query_room, int64_t key_room) {
    if (sometimes()) gradients.drelative_bias = problem.relative_bias = input({4, query_room + key_room - 1});
    if (sometimes()) {
      problem.score_function = "score; key; load_integer 1; floor_divide 1 2; load_float 3; multiply 0 4";
      gradients.dscore_floats = problem.score_floats = input({3});
      problem.score_integers = indices({3}, {-1, 0, INT64_MIN});
    }
    if (!sometimes()) return;
    problem.block_indices = indices({2, 1, 1, 2}, {0, -1, 0, -1});
    problem.block_mask_indices = tensor(nullptr, REGARD_INT32, {2, 1, 1, 2});
    problem.block_masks =
        tensor(nullptr, REGARD_BOOL, {4, REGARD_BLOCK_TOKENS, REGARD_BLOCK_TOKENS}, {3, 2, 1});
  }

  void spoil(regard_tensor& tensor) {
    switch (below(7)) {
      case 0:
        tensor = *pick(tensors());
        break;
      case 1:
        tensor.dtype = static_cast<int32_t>(below(9)) - 1;
        break;
      case 2:
        tensor.rank = static_cast<int32_t>(below(7)) - 1;
        break;
      case 3:
        tensor.shape[below(4)] = odd_number();
        break;
      case 4:
        tensor.strides[below(4)] = odd_number();
        break;
      case 5:
        resize_everywhere(tensor.shape[below(4)], odd_number());
        break;
      default:
        tensor.data = nullptr;  // so that it holds random indices
    }
  }

  // Changes a size in all tensors alike, which often leaves the call legal.
  void resize_everywhere(int64_t from, int64_t to) {
    for (regard_tensor* tensor : tensors()) std::ranges::replace(tensor->shape, from, to);
  }

  void spoil_option() {
    regard_problem& p = problem;
    *pick<bool*>({&p.has_scale, &p.has_softcap, &p.has_window_left, &p.has_window_right}) = true;
    *pick<double*>({&p.scale, &p.softcap, &p.softcap, &p.dropout_p}) = odd_real();
    *pick<int64_t*>({&p.window_left, &p.window_right, &p.shift, &p.max_seqlen_q, &p.max_seqlen_kv,
                     &p.dropout_origin[below(4)]}) = odd_number();
    *pick<int32_t*>({&p.align, &p.align, &p.align, &p.layout, &p.device.index}) =
        static_cast<int32_t>(below(5));
  }

  bool allocate(regard_tensor& tensor) {
    if (tensor.dtype < REGARD_FLOAT32 || tensor.dtype > REGARD_BOOL) return true;
    int64_t lowest = 0;
    int64_t highest = 0;
    for (int axis = 0; axis < std::min<int>(tensor.rank, REGARD_MAX_RANK); ++axis) {
      if (tensor.shape[axis] > REGARD_BLOCK_TOKENS || tensor.strides[axis] > 1000 ||
          tensor.strides[axis] < -1000)
        return false;
      const int64_t reach = (std::max<int64_t>(tensor.shape[axis], 1) - 1) * tensor.strides[axis];
      (reach < 0 ? lowest : highest) += reach;
    }
    const int size = size_of(static_cast<DType>(tensor.dtype));
    std::vector<char>& memory = memory_.emplace_back((highest - lowest + 1) * size);
    for (size_t n = 0; n < memory.size(); n += size) memory[n] = static_cast<char>(below(4));
    // Offsets and lengths that still have their first form keep their legal values.
    const std::vector<int64_t> legal = indices_at(tensor.data);
    if (legal.size() * sizeof(int64_t) == memory.size())
      std::memcpy(memory.data(), legal.data(), memory.size());
    tensor.data = memory.data() - lowest * size;
    return true;
  }

  std::mt19937 random_;
  std::deque<std::vector<char>> memory_;
};

bool is_result_or_refusal(regard_status status) {
  return status >= REGARD_OK && status <= REGARD_UNSUPPORTED;
}

regard_status run(Fuzzer& call, const regard_gradients* gradients) {
  regard_plan plan{.struct_size = sizeof(plan)};
  const regard_status planned = regard_get_plan(&call.problem, &call.outputs, gradients, &plan);
  std::vector<char> workspace(planned == REGARD_OK ? plan.workspace_bytes : 0);
  call.execution = {sizeof(regard_execution), nullptr, workspace.data(), workspace.size(), 1};
  const regard_status status = gradients != nullptr ? call.backward() : call.forward();
  EXPECT_TRUE(planned == REGARD_OK || status != REGARD_OK) << "it ran what it would not plan";
  return status;
}

TEST(Fuzz, EveryDescriptorGivesAResultOrAnError) {
  std::vector<regard_backend_info> on_cpu = backends();
  std::erase_if(
      on_cpu, [](auto& info) { return info.state != REGARD_ABLE || info.device.type != REGARD_DEVICE_CPU; });
  std::map<regard_status, int> outcomes;
  for (uint32_t seed = 0; seed < 6000; ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    Fuzzer call(seed);
    call.problem.backend = on_cpu[seed % on_cpu.size()].name;
    regard_plan plan{.struct_size = sizeof(plan)};
    ASSERT_TRUE(is_result_or_refusal(regard_get_plan(&call.problem, &call.outputs, nullptr, &plan)));
    ASSERT_TRUE(is_result_or_refusal(regard_get_plan(&call.problem, &call.outputs, &call.gradients, &plan)));
    if (!call.allocate()) continue;
    for (const regard_status status : {run(call, nullptr), run(call, &call.gradients)}) {
      ASSERT_TRUE(is_result_or_refusal(status)) << regard_last_error();
      ++outcomes[status];
    }
  }
  // A fuzzer whose calls are all refused, or all legal, would show little.
  EXPECT_GT(outcomes[REGARD_OK], 3000);
  EXPECT_GT(outcomes[REGARD_INVALID_VALUE], 1000);
  EXPECT_GT(outcomes[REGARD_INVALID_TYPE], 100);
}

}  // namespace
}  // namespace regard::test
