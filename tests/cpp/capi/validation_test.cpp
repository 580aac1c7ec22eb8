#include <gtest/gtest.h>

#include "capi/small_call.hpp"

namespace regard::test {
namespace {

// Each test spoils a legal call, and `refuses` checks the outcome and makes the call legal again.
class Validation : public testing::Test, protected SmallCall {
 protected:
  Validation() {
    problem.backend = "reference";
    keep();
  }

  void keep() {
    legal_problem_ = problem;
    legal_outputs_ = outputs;
    legal_gradients_ = gradients;
  }

  void restore() {
    problem = legal_problem_;
    outputs = legal_outputs_;
    gradients = legal_gradients_;
  }

  void expect_refusal(regard_status status, const char* message,
                      regard_status expected = REGARD_INVALID_VALUE) {
    EXPECT_EQ(status, expected) << message;
    EXPECT_TRUE(last_error_has(message)) << "wanted: " << message << "\n   got: " << regard_last_error();
    EXPECT_TRUE(wrote_nothing()) << message;
    restore();
  }

  void refuses(const char* message) { expect_refusal(forward(), message); }
  void refuses_type(const char* message) { expect_refusal(forward(), message, REGARD_INVALID_TYPE); }
  void refuses_backward(const char* message) { expect_refusal(backward(), message); }

  void accepts() {
    EXPECT_EQ(forward(), REGARD_OK) << regard_last_error();
    restore();
  }

 private:
  regard_problem legal_problem_{};
  regard_outputs legal_outputs_{};
  regard_gradients legal_gradients_{};
};

TEST_F(Validation, Types) {
  problem.q.dtype = REGARD_INT32;
  refuses_type("q is int32, but must be float32, float16, bfloat16 or float8_e4m3fn");
  problem.v.dtype = REGARD_FLOAT16;
  refuses_type("v is float16, but must be float32, as q is");
  problem.k.dtype = 262;
  refuses_type("k has type 262");
  outputs.lse.dtype = REGARD_BFLOAT16;
  refuses_type("lse is bfloat16, but must be float32");
  problem.mask = input({3, 5});
  refuses_type("mask is float32, but must be bool");
  problem.bias = indices({1}, {0});
  refuses_type("bias is int64");
  problem.seqlens_q = input({2});
  refuses_type("seqlens_q is float32, but must be int32 or int64");
  problem.rng_state = input({2});
  refuses_type("rng_state is float32, but must be int64");
}

TEST_F(Validation, Shapes) {
  problem.k = {};
  refuses("k is not given");
  problem.q.rank = 5;
  refuses("q has 5 axes");
  problem.q = input({3, 4, 8});
  refuses("q has shape [3, 4, 8], but must be [batch, sequence, heads, dim]");
  problem.q.shape[1] = -1;
  refuses("each size must be from 0 to 2^31 - 1");
  problem.q = input({2, 3, 4, 577});
  refuses("head dim must be from 1 to 576");
  problem.v = input({2, 5, 2, 513});
  refuses("head dim must be from 1 to 512");
  problem.v = input({2, 6, 2, 6});
  refuses("v has shape [2, 6, 2, 6], but must be [2, 5, 2, 6], that is [batch, sequence, kv heads, dim]");
  problem.k = input({2, 5, 3, 8});
  problem.v = input({2, 5, 3, 6});
  refuses("its 3 heads must divide q's 4");
  outputs.out = result({2, 3, 4, 8});
  refuses("out has shape [2, 3, 4, 8], but must be [2, 3, 4, 6]");
  outputs.lse = result({2, 3, 4});
  refuses("lse has shape [2, 3, 4], but must be [2, 4, 3]");
  problem.bias = input({2, 3, 5});
  refuses("bias has shape [2, 3, 5], but must broadcast to [2, 4, 3, 5]");
  problem.alibi_slopes = input({2});
  refuses("alibi_slopes has shape [2], but must be [4]");
  problem.sinks = input({1, 4});
  refuses("sinks has shape [1, 4], but must be [4]");
}

TEST_F(Validation, Memory) {
  problem.q.data = nullptr;
  refuses("q has shape [2, 3, 4, 8], but its data is NULL");
  problem.q.data = static_cast<char*>(problem.q.data) + 2;
  refuses("must be aligned to its element size, 4");
  problem.k.strides[1] = INT64_MIN;
  refuses("it must span less than 2^56 elements");
  problem.q = tensor(problem.q.data, REGARD_FLOAT32, {INT32_MAX, INT32_MAX, INT32_MAX, 8}, {0, 0, 0, 0});
  refuses("its sizes must multiply to less than 2^56");
  outputs.out.strides[2] = 0;
  refuses("no two of its elements may share an address");
  outputs.out.strides[0] = 1;
  refuses("no two of its elements may share an address");
}

TEST_F(Validation, EightBitProducts) {
  problem.precision = 2;
  refuses("precision is 2");
  problem.precision = REGARD_PRECISION_8BIT;
  refuses("precision is 8bit, which is for q in float16 or bfloat16, but q is float32");
  problem.precision = REGARD_PRECISION_8BIT;
  refuses_backward("precision 8bit is given to backward");
  problem.q_descale = input({2, 2});
  refuses("q_descale is given, but is only for q in float8_e4m3fn");
  problem.q.dtype = REGARD_FLOAT8_E4M3;
  refuses_type("k is float32, but must be float8_e4m3fn, as q is");

  problem.q.dtype = problem.k.dtype = problem.v.dtype = REGARD_FLOAT8_E4M3;
  keep();
  refuses_type("out is float32, but must be bfloat16");
  refuses_backward("q is given to backward in float8_e4m3fn");
  problem.q_descale = input({2, 4});
  outputs.out.dtype = REGARD_BFLOAT16;
  refuses("q_descale has shape [2, 4], but must broadcast to [2, 2]");
}

TEST_F(Validation, APlanSaysThatItKeepsSixteenBits) {
  problem.q.dtype = problem.k.dtype = problem.v.dtype = outputs.out.dtype = REGARD_BFLOAT16;
  problem.precision = REGARD_PRECISION_8BIT;
  EXPECT_STREQ(plan(problem, outputs).kernel, "unfused float64 forward, in 16 bits");
}

TEST_F(Validation, BlockSparseMasks) {
  std::vector<uint8_t> flags(size_t{REGARD_BLOCK_TOKENS} * REGARD_BLOCK_TOKENS);
  const regard_tensor one_mask =
      tensor(flags.data(), REGARD_BOOL, {1, REGARD_BLOCK_TOKENS, REGARD_BLOCK_TOKENS});
  problem.block_masks = one_mask;
  refuses("block_indices is not given");
  problem.block_indices = indices({1, 1}, {0});
  refuses("block_indices has shape [1, 1], but must be [batch, heads, query blocks, entries]");
  problem.block_indices = indices({1, 1, 2, 1}, {0, 0});
  refuses("must have 1 rows, one for each 128 of the 3 queries");
  problem.block_indices = indices({1, 2, 1, 1}, {0, 0});
  refuses("block_indices has shape [1, 2, 1, 1], but must broadcast to [2, 4, 1, 1]");
  problem.block_indices = input({1, 1, 1, 1});
  refuses_type("block_indices is float32");
  problem.block_indices = indices({2, 1, 1, 1}, {0, 1});
  refuses("block_indices[1, 0, 0, 0] is 1, but each row must list blocks of keys that exist");
  problem.block_indices = indices({1, 1, 1, 2}, {0, 0});
  refuses("block_indices[0, 0, 0, 1] is 0");
  problem.block_indices = indices({1, 1, 1, 2}, {-1, 0});
  refuses("block_indices[0, 0, 0, 1] is 0");
  problem.block_indices = indices({1, 1, 1, 2}, {0, -2});
  refuses_backward("block_indices[0, 0, 0, 1] is -2");

  problem.block_indices = indices({1, 1, 1, 2}, {0, -1});
  problem.block_mask_indices = indices({1, 1, 1, 2}, {0, 99});
  problem.block_masks = one_mask;
  keep();
  problem.block_masks = {};
  refuses("block_masks is not given");
  problem.block_masks.shape[2] = 64;
  refuses("block_masks has shape [1, 128, 64], but must be [1, 128, 128]");
  problem.block_mask_indices = indices({1, 1, 1, 1}, {0});
  refuses("must be [1, 1, 1, 2], as block_indices is");
  problem.block_mask_indices = indices({1, 1, 1, 2}, {1, -1});
  refuses("block_mask_indices[0, 0, 0, 0] is 1, but must be -1 or number one of block_masks");
  accepts();
}

TEST_F(Validation, BlocksMustCoverPackedQueriesButMayPassTheKeys) {
  pack();
  keep();
  problem.block_indices = indices({1, 1, 0, 1}, {});
  refuses("block_indices, bias, mask and segments must cover the longest sequence");
  problem.block_indices = indices({1, 1, 1, 2}, {0, 5});
  accepts();
}

TEST_F(Validation, RelativeBias) {
  problem.relative_bias = input({4, 8});
  refuses("relative_bias has shape [4, 8], but must broadcast to [2, 4, 7]");
  gradients.drelative_bias = result({4, 7});
  refuses_backward("relative_bias is not given");
}

TEST_F(Validation, ScoreFunctions) {
  const std::pair<const char*, const char*> bad[] = {
      {"score;", "node 1 is '', but must begin with the name of an operation"},
      {"score; system 0", "node 1 is 'system 0', but must begin"},
      {"score; add 0", "needs a node's number"},
      {"score; exp -1", "needs a node's number"},
      {"score; exp 0x0", "needs a node's number"},
      {"score; exp 1", "may use only earlier nodes"},
      {"score; exp 0 0", "has more words than exp takes"},
      {"score; key; add 0 1", "node 1 must then be a real"},
      {"score; select 0 0 0", "node 0 must then be an integer"},
      {"real 1,5", "needs a number"},
      {"real nan", "must not be NaN"},
      {"integer 9223372036854775808; to_real 0", "needs an int64"},
      {"key", "ends with an integer"},
      {"key; load_float 0", "score_floats is not given"},
      {"key; load_integer 0; to_real 1", "score_integers is not given"}};
  for (const auto& [text, message] : bad) {
    problem.score_function = text;
    refuses(message);
  }
  problem.score_floats = input({3});
  refuses("score_function is not given");

  std::string text = "real -inf";
  for (int nodes = 1; nodes < 128; ++nodes) text += ";\n score";
  const std::string too_long = text + "; score";
  problem.score_function = too_long.c_str();
  refuses("score_function has 129 nodes, but may have at most 128");
  problem.score_function = text.c_str();
  accepts();
}

TEST_F(Validation, APlanOwnsItsScoreFunction) {
  std::string text = "real 0";
  problem.score_function = text.c_str();
  const PlanHandle handle(REGARD_FORWARD, problem, outputs);
  text.back() = '1';
  EXPECT_THROW(handle.run(problem, outputs, nullptr, {}), Error);
  problem.score_function = "real 0";
  handle.run(problem, outputs, nullptr, {});
  EXPECT_FLOAT_EQ(*static_cast<float*>(outputs.lse.data), std::log(5.0F));
}

TEST_F(Validation, TermsWithoutHigherDerivatives) {
  const regard_tangents tangents{
      .struct_size = sizeof tangents, .tout = result({2, 3, 4, 6}), .tlse = result({2, 4, 3})};
  const regard_call call{sizeof call, REGARD_TANGENT, &problem, &outputs, nullptr, &tangents};
  regard_plan_handle handle = nullptr;
  problem.relative_bias = input({7});
  expect_refusal(regard_plan_create(&call, &handle), "relative_bias is given to tangent");
  problem.score_function = "score";
  expect_refusal(regard_plan_create(&call, &handle), "score_function is given to tangent");
  outputs.out = {};
  expect_refusal(regard_plan_create(&call, &handle), "out is not given");
}

TEST_F(Validation, AnEmptyBatchGivesTheRelativeBiasAGradientOfZero) {
  for (regard_tensor* of_batch :
       {&problem.q, &problem.k, &problem.v, &outputs.out, &outputs.lse, &outputs.stats, &gradients.dout,
        &gradients.dq, &gradients.dk, &gradients.dv})
    of_batch->shape[0] = 0;
  problem.relative_bias = input({1, 4, 7});
  for (const char* backend : {"reference", ""}) {
    problem.backend = backend;
    gradients.drelative_bias = result({1, 4, 7});
    if (backward() == REGARD_UNSUPPORTED) continue;  // a build with no cpu back end
    EXPECT_EQ(results().back(), std::vector<float>(28)) << backend;
  }
}

TEST_F(Validation, OptionValues) {
  problem.layout = 4;
  refuses("layout is 4");
  problem.align = -1;
  refuses("align is -1");
  problem.device.type = 3;
  refuses("device.type is 3");
  problem.device.index = 1;
  refuses("device.index is 1");
  problem.has_scale = true;
  problem.scale = NAN;
  refuses("scale is nan");
  problem.has_softcap = true;
  refuses("softcap is 0, but must be positive");
  problem.has_window_left = true;
  problem.window_left = -1;
  refuses("the window's left side is -1");
  problem.dropout_p = 1.5;
  refuses("dropout_p is 1.5, but must be from 0 to 1");
  problem.dropout_origin[2] = int64_t{1} << 31;
  refuses("dropout_origin is 2147483648");
  problem.shift = 2;
  refuses("shift is 2, but must be 0 without REGARD_ALIGN_SHIFT");
  problem.max_seqlen_kv = -3;
  refuses("max_seqlen_kv is -3");
}

TEST_F(Validation, ARightPaddedBatchMustNameItsAlignment) {
  problem.k.shape[1] = problem.v.shape[1] = 3;
  problem.seqlens_kv = indices({2}, {3, 1});
  problem.causal = true;
  keep();
  refuses("give seqlens_q or align top_left");
  std::swap(problem.seqlens_q, problem.seqlens_kv);
  refuses("seqlens_q comes without seqlens_kv");
  const regard_tensor whole = indices({2, 3}, {1, 1, 1, 1, 1, 1});
  const regard_tensor padded = indices({2, 3}, {1, 1, 1, 1, 0, 0});
  const auto segment = [&](const regard_tensor& queries, const regard_tensor& keys,
                           bool with_lengths = false) {
    problem.segment_ids_q = queries;
    problem.segment_ids_kv = keys;
    if (!with_lengths) problem.seqlens_kv = {};
  };
  segment(whole, whole, true);
  refuses("seqlens_kv comes without seqlens_q");
  segment(whole, padded);
  refuses("in sequence 1 only segment_ids_kv has padding");
  segment(padded, whole);
  refuses("in sequence 1 only segment_ids_q has padding");

  segment(padded, padded);
  accepts();
  segment(padded, whole, true);
  problem.seqlens_q = indices({2}, {3, 3});
  accepts();
  problem.align = REGARD_ALIGN_BOTTOM_RIGHT;
  accepts();
  problem.seqlens_q = problem.seqlens_kv;
  accepts();
  problem.causal = false;
  accepts();
}

TEST_F(Validation, NothingThatIsSetIsIgnored) {
  problem.scale = 0.5;
  refuses("scale is set, but has_scale is not");
  problem.softcap = 30;
  refuses("softcap is set, but has_softcap is not");
  problem.window_left = 2;
  refuses("window_left is set, but has_window_left is not");
  problem.window_right = 2;
  refuses("window_right is set, but has_window_right is not");
  problem.mask.data = problem.q.data;
  refuses("mask has data or axes, but its dtype is REGARD_ABSENT");
  outputs.lse.dtype = REGARD_ABSENT;
  refuses("lse has data or axes");
  gradients.dk.dtype = REGARD_ABSENT;
  refuses_backward("dk has data or axes");
}

TEST_F(Validation, Append) {
  const regard_append_call legal{.struct_size = sizeof legal,
                                 .k = problem.k,
                                 .k_cache = result({2, 7, 2, 8}),
                                 .seqlens_kv = indices({2}, {0, 2})};
  regard_append_call call = legal;
  call.page_table = indices({2, 1}, {1, 0});
  call.page_table.dtype = REGARD_ABSENT;
  expect_refusal(regard_append(&call, nullptr),
                 "page_table has data or axes, but its dtype is REGARD_ABSENT");
  call = legal;
  call.k_cache = result({14, 2, 8});
  expect_refusal(regard_append(&call, nullptr), "k_cache has shape [14, 2, 8], but must have 4 axes, bshd");
  EXPECT_EQ(regard_append(&legal, nullptr), REGARD_OK) << regard_last_error();
}

TEST_F(Validation, ABiasOverAllPackedTokensIsNotReadAsEachSequences) {
  pack();
  keep();
  for (const Dims shape : {Dims{10}, Dims{6, 1}, Dims{4, 6, 10}}) {
    problem.bias = input(shape);
    refuses("as long as all the packed tokens");
  }
  problem.bias = input({2, 1, 6, 10});
  accepts();
  problem.bias = input({6, 10});
  problem.cu_seqlens_q = indices({3}, {0, 6, 6});
  problem.cu_seqlens_kv = indices({3}, {0, 10, 10});
  accepts();
}

TEST_F(Validation, LengthsAndOffsets) {
  problem.seqlens_kv = indices({2}, {5, 6});
  refuses("seqlens_kv[1] is 6, but must be from 0 to 5");
  problem.cu_seqlens_q = indices({3}, {0, 3, 6});
  refuses("need the layout thd");
  pack();
  keep();
  problem.cu_seqlens_kv = {};
  refuses("cu_seqlens_kv is not given");
  problem.cu_seqlens_kv = indices({2}, {0, 10});
  refuses("cu_seqlens_kv has shape [2], but must be [3]");
  problem.cu_seqlens_q = indices({3}, {0, 4, 3});
  refuses("cu_seqlens_q[2] is 3, but must be from 4 to 6");
  problem.cu_seqlens_kv = indices({3}, {0, 7, 11});
  refuses("cu_seqlens_kv[2] is 11");
  problem.seqlens_q = indices({2}, {3, 1});
  refuses("seqlens_q[0] is 3, but must be from 0 to 2");
  problem.bias = input({4, 6});
  refuses("sequence 0 has 7 tokens, but block_indices, bias, mask and segments must cover the longest");
  problem.bias = input({4, 7});
  problem.max_seqlen_kv = 1;
  accepts();
}

TEST_F(Validation, Pages) {
  page();
  keep();
  problem.seqlens_kv = {};
  refuses("page_table needs seqlens_kv");
  problem.seqlens_kv = indices({2}, {6, 5});
  refuses("page_table[1, 1] is -1, but must number one of k's 5 pages");
  problem.seqlens_kv = indices({2}, {9, 0});
  refuses("seqlens_kv[0] is 9, but must be from 0 to 8");
  refuses_backward("pages are for forward only");
  accepts();
  pack();
  page();
  accepts();
}

TEST_F(Validation, Segments) {
  problem.segment_ids_q = indices({2, 3}, {1, 1, 2, 1, 2, 1});
  problem.segment_ids_kv = indices({2, 5}, {1, 0, 2, 0, 0, 1, 1, 2, 2, 2});
  problem.causal = true;
  keep();
  refuses("segment_ids_q[1, 2] is 1, which starts a second run");
  problem.segment_ids_kv = {};
  refuses("segment_ids_kv is not given");
  problem.segment_pos_q = problem.segment_ids_q;
  refuses("segment_pos_kv is not given");
  problem.segment_pos_q = indices({2, 3}, {0, int64_t{1} << 31, 0, 0, 0, 1});
  problem.segment_pos_kv = problem.segment_ids_kv;
  refuses("segment_pos_q[0, 1] is 2147483648, but must fit in int32");
  problem.segment_pos_q = problem.segment_ids_q;
  problem.segment_pos_kv = problem.segment_ids_kv;
  accepts();
  problem.causal = false;
  accepts();
  problem.seqlens_q = indices({2}, {3, 2});
  accepts();
}

TEST_F(Validation, Gradients) {
  outputs.stats = {};
  refuses_backward("stats is not given");
  gradients.dout = {};
  refuses_backward("dout is not given");
  gradients.dk = result({2, 5, 4, 8});
  refuses_backward("dk has shape [2, 5, 4, 8], but must be [2, 5, 2, 8]");
  gradients.dbias = result({3, 5});
  refuses_backward("bias is not given");
  problem.bias = input({1, 5});
  gradients.dbias = result({3, 5});
  refuses_backward("dbias has shape [3, 5], but must be [1, 5]");
  gradients.dsinks = result({4});
  refuses_backward("sinks is not given");
}

TEST_F(Validation, AcceptsWhatIsOddButLegal) {
  problem.k.data = static_cast<float*>(problem.k.data) + 7;
  problem.k.strides[3] = -1;
  problem.v.strides[2] = 0;
  accepts();
  problem.bias = input({});
  problem.has_window_right = true;
  problem.window_right = INT64_MAX;
  accepts();
  problem.k = tensor(nullptr, REGARD_FLOAT32, {2, 0, 2, 8});
  problem.v = tensor(nullptr, REGARD_FLOAT32, {2, 0, 2, 6});
  accepts();
}

}  // namespace
}  // namespace regard::test
