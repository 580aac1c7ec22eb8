// The call's score function on a fragment of scores, in a kernel that is compiled for it.
#pragma once

#include "arch/cuda/arch.cuh"
#include "backends/gpu/score_function.hpp"
#include "backends/hopper/step.cuh"

namespace regard::hopper {

template <Tiling T, class Source = gpu::CompiledFunction>
class TileFunction {
 public:
  using Tile = Fragment<T.columns>;

  REGARD_SM90 TileFunction(const Params& params, const Step& step, Consumer consumer)
      : params_(params),
        evaluation_(params.problem.score_function),
        batch_(step.batch),
        head_(step.head),
        own_(step.own.begin + consumer.row(0)),
        other_(step.other.begin + lane_column()) {}

  REGARD_SM90 void apply(Tile& scores) {
    by_columns([&](int i) { scores[i] = evaluate(scores[i], i); });
  }

  // Also takes `dp`, which is 0 where a key is hidden, back through the function. weight(score, i) is the
  // softmax's.
  template <class Weight>
  REGARD_SM90 void apply(Tile& scores, Tile& dp, Weight weight) {
    gpu::FloatGradients<cuda::Arch, Nodes, T.owns_queries() ? Role::query : Role::key, 2> floats(
        params_.term_gradients, {}, static_cast<int32_t>(blockIdx.x));
    by_columns([&](int i) {
      scores[i] = evaluate(scores[i], i);
      if (scores[i] == -infinity) dp[i] = 0;
      if constexpr (T.function == Function::learned) {
        evaluation_.backward(dp[i] == 0 ? 0 : weight(scores[i], i) * dp[i], floats.adder(half_of(i)));
        if (half_of(i) == 1) floats.end_column();
      }
      dp[i] = evaluation_.backward(dp[i]);
    });
    if constexpr (T.function == Function::learned) floats.end_tile();
  }

 private:
  using Nodes = CompiledNodes<Source>;

  template <class Body>
  REGARD_SM90 static void by_columns(Body body) {
    unrolled<Tile::size>([&](int n) { body(n / 4 * 4 + n % 2 * 2 + n / 2 % 2); });
  }

  REGARD_SM90 float evaluate(float product, int i) {
    const int32_t own = own_ + 8 * half_of(i);
    const int32_t other = other_ + column_of(i);
    return evaluation_.forward(
        __fmul_rn(product, params_.problem.scale),
        {batch_, head_, T.owns_queries() ? own : other, T.owns_queries() ? other : own});
  }

  const Params& params_;
  ScoreEvaluation<gpu::FunctionMath<cuda::Arch>, Nodes> evaluation_;
  int32_t batch_, head_;
  int32_t own_, other_;  // of the lane's first score
};

}  // namespace regard::hopper
