// Which arguments a call needs, and which may not be given together.
#include "semantics/validate.hpp"

namespace regard {
namespace {

void require_given(const Description& given, std::string_view name, bool needed) {
  if (needed && !given.gives(argument_named(name))) reject(name, " is not given, but this call needs it");
}

void check_packing_and_pages(const regard_problem& problem) {
  const bool packed = problem.layout == REGARD_THD;
  const bool paged = is_given(problem.page_table);
  if (!packed && (is_given(problem.cu_seqlens_q) || is_given(problem.cu_seqlens_kv))) {
    reject("cu_seqlens_q and cu_seqlens_kv need the layout thd, but the layout is ",
           layout_names[problem.layout]);
  }
  if (paged && !is_given(problem.seqlens_kv)) reject("page_table needs seqlens_kv, which is not given");
  if (paged && is_given(problem.cu_seqlens_kv))
    reject("cu_seqlens_kv is given, but with page_table the keys' lengths come from seqlens_kv alone");
}

void check_differentiable(const Description& given) {
  const regard_problem& problem = given.problem;
  const std::string_view operation = name_of(given.operation);
  const char* e4m3 = name_of(DType::e4m3);
  if (problem.q.dtype == REGARD_FLOAT8_E4M3)
    reject("q is given to ", operation, " in ", e4m3, ", but 8-bit products are for forward only");
  if (problem.precision == REGARD_PRECISION_8BIT)
    reject("precision 8bit is given to ", operation, ", but 8-bit products are for forward only");
  for (const std::string_view name : {"relative_bias", "score_function"}) {
    if (has_tangents(given.operation) && given.gives(argument_named(name)))
      reject(name, " is given to ", operation, ", but has no forward-mode or second derivative");
  }
  if (is_given(problem.page_table))
    reject("page_table is given to ", operation, ", but pages are for forward only");
  if (is_given(problem.draft_mask))
    reject("draft_mask is given to ", operation, ", but drafts are for forward only");
  if (problem.k.dtype == REGARD_FLOAT8_E4M3)
    reject("k is given to ", operation, " in ", e4m3, ", but such a cache is for forward only");
}

void check_descales(const regard_problem& problem) {
  if (problem.q.dtype != REGARD_FLOAT8_E4M3 && is_given(problem.q_descale))
    reject("q_descale is given, but is only for q in ", name_of(DType::e4m3));
  if (problem.k.dtype != REGARD_FLOAT8_E4M3 && (is_given(problem.k_descale) || is_given(problem.v_descale))) {
    const char tensor = is_given(problem.k_descale) ? 'k' : 'v';
    reject(tensor, "_descale is given, but is only for k and v in ", name_of(DType::e4m3));
  }
}

// Only forward mode may leave `out` out, and then it has no other output.
void check_needs_of_operation(const Description& given) {
  const regard_outputs& outputs = given.outputs;
  const bool has_others = is_given(outputs.lse) || is_given(outputs.stats) || is_given(outputs.max_scores);
  require_given(given, "out", given.operation != Operation::tangent || has_others);
  for (const char* name : {"stats", "dout"}) require_given(given, name, has_gradients(given.operation));
  for (const char* name : {"tout", "tlse"}) require_given(given, name, has_tangents(given.operation));
}

void check_needs_of_options(const Description& given) {
  const regard_problem& problem = given.problem;
  const bool positions = is_given(problem.segment_pos_q) || is_given(problem.segment_pos_kv);
  const bool segments = positions || is_given(problem.segment_ids_q) || is_given(problem.segment_ids_kv);
  const bool block_masks = is_given(problem.block_mask_indices) || is_given(problem.block_masks);
  require_given(given, "cu_seqlens_kv", problem.layout == REGARD_THD && !is_given(problem.page_table));
  for (const char* name : {"segment_ids_q", "segment_ids_kv"}) require_given(given, name, segments);
  for (const char* name : {"segment_pos_q", "segment_pos_kv"}) require_given(given, name, positions);
  for (const char* name : {"block_indices", "block_mask_indices", "block_masks"})
    require_given(given, name, block_masks);
  require_given(given, "score_function", is_given(problem.score_floats) || is_given(problem.score_integers));
}

}  // namespace

void require_type_or_nothing(std::string_view name, const regard_tensor& tensor) {
  if (is_given(tensor) || (tensor.data == nullptr && tensor.rank == 0)) return;
  reject(name, " has data or axes, but its dtype is REGARD_ABSENT: set the dtype, or zero all of it");
}

void validate_presence(const Description& given) {
  for (const Argument& argument : arguments) {
    if (argument.kind == Kind::tensor) require_type_or_nothing(argument.name, given.tensor(argument));
  }
  check_packing_and_pages(given.problem);
  if (given.operation != Operation::forward) check_differentiable(given);
  check_descales(given.problem);
  check_needs_of_operation(given);
  check_needs_of_options(given);
}

}  // namespace regard
