#include "backends/hopper/choice.hpp"

#include <algorithm>
#include <charconv>

namespace regard::hopper {
namespace {

// Backward is `fused`, five products and a float32 sum of dq, or `split`, seven products and no sum.
// A number after either picks an alternative tiling, where the table has several.
constexpr std::string_view fused_variant = "fused";
constexpr std::string_view split_variant = "split";

bool same_purpose(const Tiling& a, const Tiling& b) {
  return a.job == b.job && a.features == b.features && a.dim == b.dim && a.dim_v == b.dim_v;
}

Features features_needed(const Problem& problem) {
  const bool general = problem.mask.given() || problem.bias.given() || problem.slopes.given() ||
                       problem.softcap != 0 || problem.dropout.active || scales_first(problem) ||
                       (problem.segmented() && !problem.segments_are_runs());
  return general ? Features::general : Features::plain;
}

int alternative_in(std::string_view variant) {
  int number = 0;
  std::from_chars(variant.data() + lesser(variant.find_first_of("123456789"), variant.size()),
                  variant.data() + variant.size(), number);
  return number;
}

int64_t typical_length(const Side& side, int32_t batch) {
  return side.packed() ? side.capacity / greater(batch, 1) : side.max_length;
}

// By a typical query.
int64_t keys_seen(const Problem& problem) {
  const int64_t keys = typical_length(problem.keys, problem.batch);
  return lesser(problem.band.left + problem.band.right, problem.band.bounded() ? keys / 2 : keys);
}

// The smallest that fits, since the table is in order of size.
const Tiling* find_tiling(const Call& call, Job job) {
  const Problem& problem = call.problem;
  const Features features = features_needed(problem);
  const Tiling* first = std::ranges::find_if(tilings, [&](const Tiling& tiling) {
    return tiling.job == job && tiling.features == features && tiling.dim >= problem.dim &&
           tiling.dim_v >= problem.dim_v;
  });
  if (first == std::end(tilings)) return nullptr;
  const Tiling* end =
      std::find_if(first, std::end(tilings), [&](const Tiling& row) { return !same_purpose(*first, row); });
  return first + lesser<ptrdiff_t>(alternative_in(call.variant), end - first - 1);
}

bool can_fuse(const Call& call) {
  const Gradients& wanted = call.gradients;
  return !call.problem.deterministic && wanted.dq.given() && (wanted.dk.given() || wanted.dv.given()) &&
         (!wanted.dbias.given() || (call.problem.softcap == 0 && bias_terms(call) > 1)) &&
         find_tiling(call, Job::dqdkdv) != nullptr;
}

bool fusing_pays(const Call& call) {
  const Problem& problem = call.problem;
  // Zeroing and rounding the sum must cost less than the products that it saves, and less than the second
  // pass over dropout's bits. Short sequences would also leave most of the sum's tiles as padding.
  int64_t least_keys = problem.dropout.active ? 384 : 12 * greater(problem.dim, 64);
  // A learned bias's sums compete with dq's for the way out of the multiprocessor.
  if (call.gradients.dbias.given()) least_keys *= 2;
  return keys_seen(problem) >= least_keys && typical_length(problem.queries, problem.batch) >= 256;
}

}  // namespace

std::vector<std::string> variant_names() {
  std::vector<std::string> names{std::string(fused_variant), std::string(split_variant)};
  for (int alternative = 1;; ++alternative) {
    const auto listed = [&](const Tiling& row) {
      return &row - tilings >= alternative && same_purpose(row, (&row)[-alternative]);
    };
    if (std::ranges::none_of(tilings, listed)) break;
    names.push_back(sentence(fused_variant, alternative));
    names.push_back(sentence(split_variant, alternative));
  }
  return names;
}

bool scales_first(const Problem& problem) { return !(problem.scale > 0x1p-20F && problem.scale < 0x1p20F); }

double bias_terms(const Call& call) {
  const Problem& problem = call.problem;
  const Shape shape = call.gradients.bias_shape;
  const auto summed = [](int32_t size, int32_t full) { return size == 1 ? greater<double>(full, 1) : 1; };
  return summed(shape.batch, problem.batch) * summed(shape.heads, problem.heads) *
         summed(shape.rows, problem.queries.max_length) * summed(shape.columns, problem.keys.max_length);
}

std::optional<Refusal> check_variant(const Call& call) {
  if (call.pass == Pass::forward || !call.variant.starts_with(fused_variant) || can_fuse(call)) return {};
  return refuse("variant",
                "the fused backward needs dq with dk or dv, head dims up to 128, and no determinism; and for "
                "dbias, a broadcast bias and no softcap");
}

Choice choose_kernels(const Call& call) {
  if (call.pass == Pass::forward) return {.of_queries = find_tiling(call, Job::forward)};
  if (call.variant.starts_with(fused_variant) ||
      (call.variant.empty() && can_fuse(call) && fusing_pays(call))) {
    return {.of_keys = find_tiling(call, Job::dqdkdv)};
  }
  const Gradients& wanted = call.gradients;
  Choice choice;
  if (wanted.dq.given() || wanted.dbias.given()) choice.of_queries = find_tiling(call, Job::dq);
  if (wanted.dk.given() || wanted.dv.given()) choice.of_keys = find_tiling(call, Job::dkdv);
  if (choice.of_keys == nullptr && wanted.dk.given()) choice.of_keys = find_tiling(call, Job::dk);
  if (wanted.dv.given() && (choice.of_keys == nullptr || !choice.of_keys->makes_dv()))
    choice.of_values = find_tiling(call, Job::dv);
  return choice;
}

std::string describe(const Choice& choice) {
  constexpr const char* jobs[] = {"forward", "dq", "dkdv", "dk", "dv", "dqdkdv"};
  std::string text;
  for (const Tiling* tiling : {choice.of_queries, choice.of_keys, choice.of_values}) {
    if (tiling == nullptr) continue;
    text += sentence(text.empty() ? "" : " + ", jobs[static_cast<int>(tiling->job)],
                     tiling->general() ? " general d" : " plain d", tiling->dim, "/", tiling->dim_v, " ",
                     tiling->rows(), "x", tiling->columns);
  }
  return text.empty() ? "row sums only" : text;
}

}  // namespace regard::hopper
