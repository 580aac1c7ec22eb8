// NVRTC needs no GPU, and comes with the CUDA toolkit.
#include "arch/cuda/compiler/nvrtc.hpp"

#include <gtest/gtest.h>

#include "backends/gpu/score_source.hpp"
#include "backends/tile/params.hpp"
#include "backends/tile/selection.hpp"
#include "semantics/validate.hpp"

namespace regard::cuda {
namespace {

std::string function_source(const char* text) {
  const ScoreFunction tensors{.float_count = 1,
                              .integer_count = 1,
                              .floats = {.dtype = DType::float32},
                              .integers = {.dtype = DType::int64}};
  const std::vector<ScoreNode> nodes = parse_score_function(text, tensors);
  return gpu::source_of({nodes.data(), static_cast<int32_t>(nodes.size())});
}

void expect_cubin(const char* function, tile::Job job, bool bare, int architecture) {
  ASSERT_TRUE(can_compile(architecture));
  const tile::Config config{DType::bfloat16, job, tile::Family::general, 64, 64, 0, 64, 32, 4, 3};
  const std::string same_layout =
      sentence("static_assert(sizeof(regard::tile::Params) == ", sizeof(tile::Params), ");");
  const std::string cubin =
      compile(function_source(function) + source_of(config, bare) + same_layout, architecture);
  EXPECT_TRUE(cubin.starts_with("\177ELF"));
  EXPECT_NE(cubin.find("tile_compiled"), std::string::npos);
}

TEST(Nvrtc, CompilesAShortFunctionIntoForward) {
  expect_cubin("score; key; load_float 1; multiply 0 2", tile::Job::out, false, 80);
}

TEST(Nvrtc, CompilesEveryOperationAndExtremeConstantIntoBackward) {
  expect_cubin(
      "score; batch; head; query; key; integer -9223372036854775808; real -inf; add 1 2; subtract 3 4;"
      "multiply 7 8; floor_divide 9 3; remainder 10 4; minimum 11 5; maximum 12 8; absolute 13; bit_and 14 3;"
      "bit_or 15 4; bit_xor 16 2; load_integer 17; load_float 18; to_real 8; divide 0 19; power 21 20; exp "
      "22;"
      "log 23; sqrt 24; tanh 25; sin 26; cos 27; erf 28; floor 29; detach 30; remainder 29 31;"
      "floor_divide 32 0; to_integer 33; less 34 3; less_equal 32 0; equal 35 36; select 37 32 6",
      tile::Job::dq, true, 90);
}

TEST(Nvrtc, GetsTheSameSourceHoweverAFunctionIsSpelled) {
  EXPECT_EQ(function_source("score; real 0.5; add 0 1"), function_source(" score ;real 5e-1;  add 0  1"));
  EXPECT_NE(function_source("score; real 0.5; add 0 1"), function_source("score; real 0.25; add 0 1"));
}

TEST(Nvrtc, TellsArchitecturesApartAndReportsItsErrors) {
  EXPECT_FALSE(can_compile(1));
  EXPECT_NE(describe_compiler(80), describe_compiler(90));
  try {
    compile("int x = undeclared;", 80);
    ADD_FAILURE() << "it compiled";
  } catch (const StatusError& error) {
    EXPECT_NE(std::string_view(error.what()).find("undeclared"), std::string_view::npos);
  }
}

}  // namespace
}  // namespace regard::cuda
