#include "backends/hopper/choice.hpp"

#include <algorithm>
#include <charconv>
#include <tuple>

#include "backends/hopper/eight_bit/choice.hpp"
#include "backends/hopper/estimates.hpp"
#include "backends/hopper/needs.hpp"

namespace regard::hopper {
namespace {

// The `fused` backward makes five matrix products and sums dq atomically in float32. The `separate` one makes
// seven, and needs no atomics. In a build for tuning, a number after either name picks a candidate tiling.
constexpr std::string_view fused_variant = "fused";
constexpr std::string_view separate_variant = "separate";
// Forces forward's second tile size, from alternates.inc.
constexpr std::string_view alternate_variant = "alternate";

bool same_purpose(const Tiling& a, const Tiling& b) {
  return a.job == b.job && a.family == b.family && a.dim == b.dim && a.dim_v == b.dim_v;
}

// The end of the run of adjacent rows that have the same job, family and head dims as `first`.
const Tiling* end_of_purpose(const Tiling& first) {
  return std::find_if(&first, std::end(tilings),
                      [&](const Tiling& row) { return !same_purpose(first, row); });
}

// The number at the end of a variant's name, or 0.
int candidate_in(std::string_view variant) {
  int number = 0;
  std::from_chars(variant.data() + lesser(variant.find_first_of("123456789"), variant.size()),
                  variant.data() + variant.size(), number);
  return number;
}

// Of the tilings that take the call, returns the one with the smallest head dims. Ties go to the simplest
// family, and then to the first row.
const Tiling* find_tiling(const Call& call, Job job) {
  const auto rank = [](const Tiling& row) { return std::tuple(row.dim, row.dim_v, row.family); };
  const Tiling* best = nullptr;
  for (const Tiling& row : tilings) {
    if (row.job == job && (best == nullptr || rank(row) < rank(*best)) && takes(row, call)) best = &row;
  }
  if (best == nullptr) return nullptr;
  const Tiling* named =
      best + lesser<ptrdiff_t>(candidate_in(call.variant), end_of_purpose(*best) - best - 1);
  return takes(*named, call) ? named : best;
}

// A later row with the same purpose as `usual` that takes the call too, or null.
const Tiling* find_alternate(const Call& call, const Tiling* usual) {
  if (usual == nullptr) return nullptr;
  const Tiling* found = std::find_if(end_of_purpose(*usual), std::end(tilings), [&](const Tiling& row) {
    return same_purpose(*usual, row) && takes(row, call);
  });
  return found != std::end(tilings) ? found : nullptr;
}

const Tiling* choose_forward(const Call& call, int32_t multiprocessors) {
  const Problem& problem = call.problem;
  const Tiling* usual = find_tiling(call, Job::forward);
  const Tiling* alternate = find_alternate(call, usual);
  if (call.variant == alternate_variant) return alternate;
  // With `deterministic`, a sequence's bits must not depend on the size of its batch.
  if (alternate == nullptr || !call.variant.empty() || problem.deterministic) return usual;
  // Where the lengths are on the device, only short documents are known to gain, and only in a larger tile.
  if (problem.queries.ragged() || problem.keys.ragged() || problem.segmented()) {
    const bool has_short_documents =
        problem.keys.packed() && typical_length(problem.keys, problem.batch) < 512;
    return has_short_documents && usual->plain() && alternate->rows() > usual->rows() ? alternate : usual;
  }
  // On whole tiles and a full GPU, an alternate has about this share of the usual kernel's speed.
  const double alternate_speed = usual->plain() ? 0.92 : 0.82;
  return forward_time(problem, call.outputs.out, *alternate, multiprocessors) <
                 forward_time(problem, call.outputs.out, *usual, multiprocessors) * alternate_speed
             ? alternate
             : usual;
}

bool sums_key_bias(const Call& call, const Tiling* of_keys) {
  return of_keys != nullptr && has_key_bias_gradient(call) &&
         extras_for(call, *of_keys).has(Extras::key_bias);
}

bool can_fuse(const Call& call) {
  const Gradients& wanted = call.gradients;
  const Tiling* fused = find_tiling(call, Job::dqdkdv);
  return !call.problem.deterministic && wanted.dq.given() && (wanted.dk.given() || wanted.dv.given()) &&
         fused != nullptr && (!wanted.dbias.given() || sums_key_bias(call, fused));
}

// The fused kernel saves two products, but its sums of dq must be zeroed first and rounded afterwards. This
// is how many keys a query must see for that to pay, as measured on an H100.
int64_t least_keys_to_fuse(const Call& call) {
  const Problem& problem = call.problem;
  const int32_t dim = greater(problem.dim, problem.dim_v);
  // In these cases the arithmetic on each score costs the most, and the fused kernel does it only once.
  if (problem.dropout.active || problem.score_function.given() ||
      (dim <= 64 && !features_of(Family::plain).includes(call.features)))
    return 384;
  if (problem.blocks.given()) return 768;  // the fastest dq kernels take no block-sparse mask
  if (dim <= 64) return 1024;
  return dim <= 96 ? 3072 : 1536;  // at head dim 96 the sums of dq are still 128 wide
}

// With few queries, most of each tile of dq's sums would be padding.
bool fusing_pays(const Call& call) {
  const Problem& problem = call.problem;
  return keys_seen(problem) >= least_keys_to_fuse(call) &&
         typical_length(problem.queries, problem.batch) >= 256;
}

}  // namespace

std::vector<std::string> variant_names() {
  std::vector<std::string> names{std::string(fused_variant), std::string(separate_variant),
                                 std::string(alternate_variant), std::string(eight_bit::variant)};
#ifdef REGARD_HOPPER_TUNING
  for (int candidate = 1;; ++candidate) {
    const auto listed = [&](const Tiling& row) {
      return &row - tilings >= candidate && same_purpose(row, (&row)[-candidate]);
    };
    if (std::ranges::none_of(tilings, listed)) break;
    names.push_back(sentence(fused_variant, candidate));
    names.push_back(sentence(separate_variant, candidate));
  }
#endif
  return names;
}

std::optional<Refusal> check_variant(const Call& call) {
  if (call.variant == alternate_variant &&
      (call.operation != Operation::forward ||
       find_alternate(call, find_tiling(call, Job::forward)) == nullptr)) {
    return refuse("variant", "only some forward kernels have an alternate");
  }
  if (call.operation == Operation::forward || !call.variant.starts_with(fused_variant) || can_fuse(call))
    return {};
  return refuse(
      "variant",
      "the fused backward needs dq with dk or dv, head dims up to 128, no dbias and no determinism");
}

std::optional<Choice> choose_kernels(const Call& call, int32_t multiprocessors) {
  Choice choice;
  bool complete = true;
  const auto require = [&](const Tiling* tiling) {
    complete &= tiling != nullptr;
    return tiling;
  };
  const Gradients& wanted = call.gradients;
  if (call.operation == Operation::forward) {
    choice.of_queries = require(choose_forward(call, multiprocessors));
  } else if (call.variant.starts_with(fused_variant) ||
             (call.variant.empty() && can_fuse(call) && fusing_pays(call))) {
    choice.of_keys = require(find_tiling(call, Job::dqdkdv));
  } else {
    if (wanted.dk.given() || wanted.dv.given() || wanted.drelative_bias.given())
      choice.of_keys = require(find_tiling(call, Job::dkdv));
    if (wanted.dq.given() || wanted.dscore_floats.given() ||
        (wanted.dbias.given() && !sums_key_bias(call, choice.of_keys)))
      choice.of_queries = require(find_tiling(call, Job::dq));
  }
  choice.sums_key_bias = sums_key_bias(call, choice.of_keys);
  return complete ? std::optional(choice) : std::nullopt;
}

std::string describe(const Choice& choice) {
  constexpr const char* jobs[] = {"forward", "dq", "dkdv", "dqdkdv"};
  constexpr const char* families[] = {"plain", "lean", "general"};
  std::string text;
  for (const Tiling* tiling : {choice.of_queries, choice.of_keys}) {
    if (tiling == nullptr) continue;
    text += sentence(text.empty() ? "" : " + ", jobs[static_cast<int>(tiling->job)], ' ',
                     families[static_cast<int>(tiling->family)], " d", tiling->dim, "/", tiling->dim_v, " ",
                     tiling->rows(), "x", tiling->columns);
  }
  return text.empty() ? "row sums only" : text;
}

}  // namespace regard::hopper
