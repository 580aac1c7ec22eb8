// Checks the options that are not tensors, and copies them into the problem.
#include <algorithm>
#include <cfloat>
#include <cmath>

#include "semantics/validate.hpp"

namespace regard {
namespace {

void require_within(const char* name, int64_t value, int64_t low, int64_t high) {
  if (value < low || value > high) reject(name, " is ", value, ", but must be from ", low, " to ", high);
}

void require_not_negative(const char* name, int64_t value) {
  if (value < 0) reject(name, " is ", value, ", but must not be negative");
}

void check_flags(const Description& given) {
  for (const Argument& option : arguments) {
    if (option.flag != Argument::no_flag && !given.gives(option) && given.is_nonzero(option))
      reject(option.name, " is set, but has_", option.name, " is not: set both, or neither");
  }
}

void read_scaling(const regard_problem& given, Problem& problem) {
  const double scale = given.has_scale ? given.scale : 1 / std::sqrt(problem.dim);
  if (!(std::abs(scale) <= FLT_MAX)) reject("scale is ", scale, ", but must be finite in float32");
  problem.scale = static_cast<float>(scale);
  if (!given.has_softcap) return;
  if (!(given.softcap >= FLT_MIN && given.softcap <= FLT_MAX)) {
    reject("softcap is ", given.softcap, ", but must be positive and finite in float32");
  }
  problem.softcap = static_cast<float>(given.softcap);
}

Band read_band(const regard_problem& given) {
  const auto side = [](const char* name, bool is_given, int64_t keys) {
    require_not_negative(name, keys);
    return is_given ? std::min(keys, Band::open) : Band::open;
  };
  const int64_t left = side("the window's left side", given.has_window_left, given.window_left);
  const int64_t right = side("the window's right side", given.has_window_right, given.window_right);
  return {left, given.causal ? 0 : right};
}

// A dense call with as many queries as keys is most likely self-attention. If only one side were padded, the
// default diagonal would show its queries nothing or the future, and nobody would notice.
bool needs_padding_on_both_sides(const regard_problem& given, const Problem& problem) {
  const bool dense = !problem.queries.packed() && !problem.paging.given();
  const bool square = problem.queries.capacity == problem.keys.capacity && problem.keys.capacity > 1;
  const bool uses_shift = problem.uses_positions() && !problem.queries.positions.given();
  return given.align == REGARD_ALIGN_DEFAULT && dense && square && uses_shift;
}

void read_alignment(const regard_problem& given, Problem& problem) {
  const regard_align align = given.align;
  if (align < REGARD_ALIGN_DEFAULT || align > REGARD_ALIGN_SHIFT) {
    reject("align is ", align, ", but must be one of regard_align's");
  }
  problem.needs_padding_on_both_sides = needs_padding_on_both_sides(given, problem);
  if (const bool keys = problem.keys.lengths.given();
      problem.needs_padding_on_both_sides && keys != problem.queries.lengths.given()) {
    const char* missing = keys ? "seqlens_q" : "seqlens_kv";
    reject("align is not given, and ", keys ? "seqlens_kv" : "seqlens_q", " comes without ", missing, " for ",
           problem.keys.capacity, " queries and as many keys: for a right-padded batch give ", missing,
           " or align top_left, and for queries that end with the keys give align bottom_right");
  }
  require_within("shift", given.shift, -INT32_MAX, INT32_MAX);
  if (given.shift != 0 && (align != REGARD_ALIGN_SHIFT || problem.queries.positions.given())) {
    reject("shift is ", given.shift, ", but must be 0 without REGARD_ALIGN_SHIFT, and with segment_pos_q");
  }
  problem.bottom_right = align == REGARD_ALIGN_DEFAULT || align == REGARD_ALIGN_BOTTOM_RIGHT;
  problem.shift = static_cast<int32_t>(given.shift);
}

void read_dropout(const regard_problem& given, Dropout& dropout) {
  if (!(given.dropout_p >= 0 && given.dropout_p <= 1)) {
    reject("dropout_p is ", given.dropout_p, ", but must be from 0 to 1");
  }
  dropout.set_probability(given.dropout_p);
  const auto origin = [&](int axis) {
    require_within("dropout_origin", given.dropout_origin[axis], 0, INT32_MAX);
    return static_cast<uint32_t>(given.dropout_origin[axis]);
  };
  dropout.origin_batch = origin(0);
  dropout.origin_head = origin(1);
  dropout.origin_query = origin(2);
  dropout.origin_key = origin(3);
}

void read_precision(regard_precision precision, Problem& problem) {
  if (precision != REGARD_PRECISION_DEFAULT && precision != REGARD_PRECISION_8BIT)
    reject("precision is ", precision, ", but must be one of regard_precision's");
  problem.may_round_to_8_bits = precision == REGARD_PRECISION_8BIT;
  if (problem.may_round_to_8_bits && size_of(problem.q.dtype) != 2)
    reject("precision is 8bit, which is for q in float16 or bfloat16, but q is ", name_of(problem.q.dtype));
}

void read_length_hint(const char* name, int64_t hint, Side& side) {
  require_not_negative(name, hint);
  side.length_hint = hint > 0 && hint < side.max_length ? static_cast<int32_t>(hint) : side.max_length;
}

}  // namespace

regard_device validate_device(regard_device device) {
  if (device.type < REGARD_DEVICE_CPU || device.type > REGARD_DEVICE_HIP) {
    reject("device.type is ", device.type, ", but must be one of regard_device_type's");
  }
  require_within("device.index", device.index, 0, device.type == REGARD_DEVICE_CPU ? 0 : INT32_MAX);
  return device;
}

void validate_options(const Description& given, Problem& problem) {
  check_flags(given);
  read_scaling(given.problem, problem);
  problem.band = read_band(given.problem);
  read_alignment(given.problem, problem);
  read_dropout(given.problem, problem.dropout);
  read_length_hint("max_seqlen_q", given.problem.max_seqlen_q, problem.queries);
  read_length_hint("max_seqlen_kv", given.problem.max_seqlen_kv, problem.keys);
  read_precision(given.problem.precision, problem);
  problem.deterministic = given.problem.deterministic;
}

}  // namespace regard
