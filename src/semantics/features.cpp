#include "semantics/features.hpp"

#include "base/error.hpp"

namespace regard {
namespace {

Feature feature_of(Operation operation) {
  constexpr Feature features[] = {Feature::forward, Feature::backward, Feature::tangent, Feature::second};
  return features[static_cast<int>(operation) - REGARD_FORWARD];
}

Feature feature_of(DType type) {
  switch (type) {
    case DType::float32:
      return Feature::float32;
    case DType::float16:
      return Feature::float16;
    case DType::bfloat16:
      return Feature::bfloat16;
    default:
      fail(REGARD_INTERNAL_ERROR, "no feature stands for the type ", name_of(type));
  }
}

// Fast kernels take the maximum of unscaled scores. That needs a positive scale, which keeps their order, and
// one of moderate size, so that nothing overflows.
bool is_extreme(float scale) { return !(scale > 0x1p-20F && scale < 0x1p20F); }

}  // namespace

Features features_of(const Description& given, const Problem& problem) {
  Features features{feature_of(given.operation), feature_of(problem.result_type())};
  for (const Argument& argument : arguments) {
    if (argument.feature != Feature::basic && given.gives(argument)) features.add(argument.feature);
  }
  if (problem.has_e4m3_cache()) features.add(Feature::e4m3_cache);
  if (problem.has_e4m3_queries()) features.add(Feature::e4m3_queries);
  if (problem.segmented() && !problem.segments_are_runs()) features.add(Feature::scattered_segments);
  if (is_extreme(problem.scale)) features.add(Feature::extreme_scale);
  return features;
}

std::string describe(Feature feature, const Description& given) {
  if (feature == Feature::e4m3_cache) return "k and v in e4m3";
  if (feature == Feature::e4m3_queries) return "q in e4m3";
  for (const Argument& argument : arguments) {
    if (argument.feature == feature && given.gives(argument)) return std::string(argument.name);
  }
  if (feature == Feature::scattered_segments) return "segment ids that need not be runs";
  if (feature == Feature::extreme_scale) return sentence("a scale of ", given.problem.scale);
  if (feature == feature_of(given.operation)) return std::string(name_of(given.operation));
  return name_of(static_cast<DType>(given.problem.q.dtype));
}

}  // namespace regard
