#include "backends/hopper/needs.hpp"

#include "arch/cuda/sm90/layout.hpp"

namespace regard::hopper {
namespace {

// How the bias reaches this tiling's consumers: as one of the `Extras` bits for a bias.
uint32_t way_of_bias(const Problem& problem, const Tiling& tiling) {
  const View& bias = problem.bias;
  const bool floats = bias.dtype == DType::float32;
  if (floats && bias.row_stride == 0 && tiling.extras().has(Extras::key_bias)) return Extras::key_bias;
  const Side& other = tiling.owns_queries() ? problem.keys : problem.queries;
  const bool mapped = tiling.bias_stages > 0 && other.max_length > 0 && problem.heads > 0 &&
                      problem.keys.max_length < INT32_MAX / 4 && sm90::is_mappable(sm90::as_16_bits(bias));
  return !mapped ? Extras::strided_bias : floats ? Extras::mapped_float_bias : Extras::mapped_bias;
}

}  // namespace

Features features_of(Family family) {
  using enum Feature;
  constexpr Features plain{forward, backward,     float16,       bfloat16,     sinks,
                           lengths, packing,      segments,      pages,        causal,
                           window,  determinism,  shift,         partial_keys, max_scores,
                           blocks,  lse_gradient, sink_gradient, e4m3_cache,   e4m3_queries};
  constexpr Features lean =
      plain | Features{mask, bias, bias_gradient, relative_bias, alibi, softcap, dropout, score_function};
  if (family == Family::general) return lean | Features{scattered_segments, extreme_scale, drafts};
  return family == Family::lean ? lean : plain;
}

Extras extras_for(const Call& call, const Tiling& tiling) {
  const Problem& problem = call.problem;
  const bool capped = problem.softcap != 0;
  const bool has_terms = problem.bias.given() || problem.relative_bias.given() || problem.slopes.given();
  Extras extras;
  extras.set(Extras::cap, capped);
  extras.set(Extras::cap_slope, capped && tiling.makes_ds());
  // The hardware's tanh has a relative error of 2^-11, which is within a 16-bit score's own rounding. It is
  // too coarse under a large cap or beside an added term, where the accuracy rule assumes float32 scores.
  extras.set(Extras::precise_cap, capped && (problem.softcap >= 64 || has_terms));
  extras.set(Extras::scale,
             !capped && !problem.score_function.given() && call.features.has(Feature::extreme_scale));
  extras.set(Extras::k_descale, problem.k_descale.given() && !tiling.plain());
  extras.set(way_of_bias(problem, tiling), problem.bias.given());
  extras.set(Extras::relative_bias, problem.relative_bias.given());
  extras.set(problem.segmented() ? Extras::alibi_in_segments : Extras::alibi, problem.slopes.given());
  extras.set(Extras::dropout, problem.dropout.active);
  extras.set(Extras::dropout_off_grid,
             (problem.dropout.origin_query | problem.dropout.origin_key) % 16 != 0 && problem.dropout.active);
  return extras;
}

bool takes(const Tiling& tiling, const Call& call) {
  const Problem& problem = call.problem;
  if (tiling.dim < problem.dim || tiling.dim_v < problem.dim_v ||
      !features_of(tiling.family).includes(call.features) ||
      (problem.blocks.given() && !tiling.takes_blocks()) || (problem.mask.given() && !tiling.takes_masks()))
    return false;
  const bool has_function = problem.score_function.given();
  // A score function needs the registers that only a block of two consumer warpgroups has. In backward it
  // also needs the raw scores and dp together, which only a general kernel provides.
  if (has_function && (tiling.groups > 2 || (tiling.job != Job::forward && !tiling.general()))) return false;
  const Extras needed = extras_for(call, tiling);
  const Extras possible = (has_function ? tiling.with(Function::applied) : tiling).extras();
  // Bias lines and bias tiles use the same buffers, so no kernel takes both at once.
  const bool shares_buffers =
      needed.has(Extras::bias_lines) && needed.has(Extras::mapped_bias | Extras::mapped_float_bias);
  return !needed.has(~possible.bits) && !shares_buffers;
}

bool has_key_bias_gradient(const Call& call) {
  const Shape& shape = call.gradients.bias_shape;
  return call.gradients.dbias.given() && shape.rows == 1 && shape.columns > 1 &&
         call.problem.queries.max_length > 1 && !call.problem.deterministic;
}

}  // namespace regard::hopper
