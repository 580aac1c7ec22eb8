// The table of arguments. Validation, dispatch and the bindings all read it, so an argument is described
// here and nowhere else.
#pragma once

#include <cstddef>
#include <string_view>

#include "regard/regard.h"
#include "semantics/problem.hpp"

namespace regard {

// What a call can ask of a back end. Each back end declares the features that it takes, and the dispatcher
// refuses the rest on its behalf.
enum class Feature : uint8_t {
  basic,  // what every back end takes
  // The operation, q's type and the cache's.
  forward,
  backward,
  tangent,
  second,
  float32,
  float16,
  bfloat16,
  e4m3_cache,
  e4m3_queries,
  // These follow from the values of arguments; see `features_of`.
  scattered_segments,
  extreme_scale,
  // A call has these where it gives one of their arguments.
  mask,
  bias,
  alibi,
  sinks,
  lengths,
  packing,
  segments,
  pages,
  causal,
  window,
  softcap,
  dropout,
  determinism,
  shift,
  partial_keys,
  drafts,
  blocks,
  relative_bias,
  score_function,
  max_scores,
  lse_gradient,
  bias_gradient,
  sink_gradient,
};

// The struct of regard.h that has the argument: regard_problem, regard_outputs, and so on.
enum class Holder : uint8_t { problem, outputs, gradients, tangents };

enum class Kind : uint8_t {
  tensor,
  flag,       // bool
  real,       // double
  integer,    // int64_t
  layout,     // regard_layout
  align,      // regard_align
  text,       // const char*; an empty one is not given
  origin,     // int64_t[4]
  precision,  // regard_precision
};

// The element types that a tensor may have. Where q is e4m3, "as q" means bfloat16, the type of out.
enum class Types : uint8_t {
  floats,  // q alone may be e4m3 too
  as_q,
  as_q_or_e4m3,
  as_k,
  as_q_or_float32,
  float32,
  indices,
  int64,
  boolean
};

// A tensor's axes are written with a letter for the role of each:
//   b  batch           h  query heads    i  queries    d  head dim of q and k    o  batch + 1
//   p  pages in a row  g  kv heads       j  keys       e  head dim of v          2  two
//   m  drafts as queries                  n  drafts as keys  t  relative places
//   r  query blocks    w  listed blocks  c  block masks  y  a block's queries  z  a block's keys
//   f  score floats    l  score integers
// Its form says how the actual axes follow from those.
enum class Form : uint8_t {
  exact,
  tokens,          // in the layout's order; thd has no b. With pages, k and v are [pages, page size, g, dim]
  rows,            // thd has no b
  broadcast,       // leading axes may be missing, and any axis may have size 1
  optional_batch,  // b may be missing
};

struct Argument {
  static constexpr size_t no_flag = 0;

  std::string_view name;
  Holder holder;
  size_t field;  // its offset in the holder
  Kind kind;
  Feature feature;

  // The offset of an option's `has_` flag. An option with no flag counts as given where it is not 0.
  size_t flag = no_flag;

  // The rest is for tensors. A gradient or a tangent names its primal, and has that row's types and axes.
  size_t view = 0;  // the offset of its View or IndexView in `Operands`; see views.hpp
  Types types = Types::floats;
  Form form = Form::exact;
  std::string_view axes;
  std::string_view primal;
};

// clang-format off
// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are parts of names
#define REGARD_ROW(holder, name, kind, feature) \
  #name, Holder::holder, offsetof(regard_##holder, name), Kind::kind, Feature::feature
#define REGARD_TENSOR(holder, name, view, types, form, axes, feature) \
  {REGARD_ROW(holder, name, tensor, feature), Argument::no_flag, offsetof(Operands, holder.view), Types::types, Form::form, axes}
#define REGARD_GRADIENT(of, feature) \
  {REGARD_ROW(gradients, d##of, tensor, feature), Argument::no_flag, offsetof(Operands, gradients.d##of), {}, {}, {}, #of}
#define REGARD_TANGENT_OF(of) \
  {REGARD_ROW(tangents, t##of, tensor, basic), Argument::no_flag, offsetof(Operands, tangents.t##of), {}, {}, {}, #of}
#define REGARD_OPTION(name, kind, feature) {REGARD_ROW(problem, name, kind, feature)}
#define REGARD_OPTIONAL(name, kind, feature) {REGARD_ROW(problem, name, kind, feature), offsetof(regard_problem, has_##name)}
// NOLINTEND(bugprone-macro-parentheses)

// Saved PyTorch programs pass arguments by position. So a new row goes last among those of its holder.
inline constexpr Argument arguments[] = {
    //            holder   name            view                 types            form            axes    feature
    REGARD_TENSOR(problem, q,              q,                   floats,          tokens,         "bihd", basic),
    REGARD_TENSOR(problem, k,              k,                   as_q_or_e4m3,    tokens,         "bjgd", basic),
    REGARD_TENSOR(problem, v,              v,                   as_k,            tokens,         "bjge", basic),
    REGARD_TENSOR(problem, mask,           mask,                boolean,         broadcast,      "bhij", mask),
    REGARD_TENSOR(problem, bias,           bias,                as_q_or_float32, broadcast,      "bhij", bias),
    REGARD_TENSOR(problem, alibi_slopes,   slopes,              floats,          optional_batch, "bh",   alibi),
    REGARD_TENSOR(problem, sinks,          sinks,               floats,          exact,          "h",    sinks),
    REGARD_TENSOR(problem, rng_state,      dropout.state,       int64,           exact,          "2",    basic),
    REGARD_TENSOR(problem, seqlens_q,      queries.lengths,     indices,         exact,          "b",    lengths),
    REGARD_TENSOR(problem, seqlens_kv,     keys.lengths,        indices,         exact,          "b",    lengths),
    REGARD_TENSOR(problem, cu_seqlens_q,   queries.offsets,     indices,         exact,          "o",    packing),
    REGARD_TENSOR(problem, cu_seqlens_kv,  keys.offsets,        indices,         exact,          "o",    packing),
    REGARD_TENSOR(problem, segment_ids_q,  queries.segment_ids, indices,         exact,          "bi",   segments),
    REGARD_TENSOR(problem, segment_ids_kv, keys.segment_ids,    indices,         exact,          "bj",   segments),
    REGARD_TENSOR(problem, segment_pos_q,  queries.positions,   indices,         exact,          "bi",   segments),
    REGARD_TENSOR(problem, segment_pos_kv, keys.positions,      indices,         exact,          "bj",   segments),
    REGARD_TENSOR(problem, page_table,     paging.table,        indices,         exact,          "bp",   pages),
    REGARD_OPTION(layout,          layout,  basic),
    REGARD_OPTIONAL(scale,         real,    basic),
    REGARD_OPTION(causal,          flag,    causal),
    REGARD_OPTIONAL(window_left,   integer, window),
    REGARD_OPTIONAL(window_right,  integer, window),
    REGARD_OPTION(align,           align,   basic),
    REGARD_OPTIONAL(softcap,       real,    softcap),
    REGARD_OPTION(dropout_p,       real,    dropout),
    REGARD_OPTION(max_seqlen_q,    integer, basic),
    REGARD_OPTION(max_seqlen_kv,   integer, basic),
    REGARD_OPTION(deterministic,   flag,    determinism),
    REGARD_OPTION(backend,         text,    basic),
    REGARD_OPTION(shift,           integer, shift),
    REGARD_OPTION(dropout_origin,  origin,  basic),
    REGARD_OPTION(partial_keys,    flag,    partial_keys),
    REGARD_TENSOR(problem, draft_mask,     draft_mask,          boolean,         optional_batch, "bmn",  drafts),
    REGARD_TENSOR(problem, k_descale,      k_descale,           float32,         broadcast,      "bg",   e4m3_cache),
    REGARD_TENSOR(problem, v_descale,      v_descale,           float32,         broadcast,      "bg",   e4m3_cache),
    REGARD_TENSOR(problem, q_descale,      q_descale,           float32,         broadcast,      "bg",   e4m3_queries),
    REGARD_OPTION(precision,       precision, basic),
    REGARD_TENSOR(problem, block_indices,  blocks.indices,      indices,         broadcast,      "bhrw", blocks),
    REGARD_TENSOR(problem, block_mask_indices, blocks.mask_indices, indices,     broadcast,      "bhrw", blocks),
    REGARD_TENSOR(problem, block_masks,    blocks.masks,        boolean,         exact,          "cyz",  blocks),
    REGARD_TENSOR(problem, relative_bias,  relative_bias,       float32,         broadcast,      "bht",  relative_bias),
    REGARD_OPTION(score_function,  text,    score_function),
    REGARD_TENSOR(problem, score_floats,   score_function.floats, float32,       exact,          "f",    score_function),
    REGARD_TENSOR(problem, score_integers, score_function.integers, indices,     exact,          "l",    score_function),

    REGARD_TENSOR(outputs, out,            out,                 as_q,            tokens,         "bihe", basic),
    REGARD_TENSOR(outputs, lse,            lse,                 float32,         rows,           "bhi",  basic),
    REGARD_TENSOR(outputs, stats,          stats,               float32,         rows,           "bhi2", basic),
    REGARD_TENSOR(outputs, max_scores,     max_scores,          float32,         rows,           "bhi",  max_scores),

    REGARD_GRADIENT(out,   basic),
    REGARD_GRADIENT(lse,   lse_gradient),
    REGARD_GRADIENT(q,     basic),
    REGARD_GRADIENT(k,     basic),
    REGARD_GRADIENT(v,     basic),
    REGARD_GRADIENT(bias,  bias_gradient),
    REGARD_GRADIENT(sinks, sink_gradient),
    REGARD_GRADIENT(relative_bias, relative_bias),
    REGARD_GRADIENT(score_floats,  score_function),

    REGARD_TANGENT_OF(q),
    REGARD_TANGENT_OF(k),
    REGARD_TANGENT_OF(v),
    REGARD_TANGENT_OF(bias),
    REGARD_TANGENT_OF(sinks),
    REGARD_TANGENT_OF(out),
    REGARD_TANGENT_OF(lse),
};
// clang-format on

#undef REGARD_ROW
#undef REGARD_TENSOR
#undef REGARD_GRADIENT
#undef REGARD_TANGENT_OF
#undef REGARD_OPTION
#undef REGARD_OPTIONAL

// The name must be in the table.
constexpr const Argument& argument_named(std::string_view name) {
  const Argument* argument = arguments;
  while (argument->name != name) ++argument;
  return *argument;
}

// The row that gives a tensor's types, form and axes: its primal's if it has one, and otherwise its own.
constexpr const Argument& primal_of(const Argument& argument) {
  const Argument* primal = &argument;
  if (!argument.primal.empty()) primal = &argument_named(argument.primal);
  return *primal;
}

}  // namespace regard
