#include "conformance/arguments.hpp"

#include <algorithm>

#include "conformance/random.hpp"

namespace regard::conformance {
namespace {

std::vector<Axis> axes_of(regard_layout layout) {
  if (layout == REGARD_BHSD) return {batch_axis, head_axis, row_axis, column_axis};
  if (layout == REGARD_SBHD) return {row_axis, batch_axis, head_axis, column_axis};
  if (layout == REGARD_THD) return {row_axis, head_axis, column_axis};
  return {batch_axis, row_axis, head_axis, column_axis};
}

Storage writable(Storage storage) {
  return storage == Storage::shared_heads || storage == Storage::broadcast ? Storage::dense : storage;
}

Geometry result_like(const Geometry& operand, Storage storage) {
  return {operand.dtype, operand.axes, operand.shape, writable(storage)};
}

Geometry query_rows(const Case& spec, int64_t dim, Storage storage) {
  return {
      spec.dtype, axes_of(spec.layout), {spec.packed() ? 1 : spec.batch, spec.heads, spec.sq, dim}, storage};
}

int64_t pages_per_sequence(const Case& spec) { return ceil_div(spec.skv, spec.page_size); }

Geometry key_rows(const Case& spec, int64_t rows, int64_t dim, Storage storage, int skew) {
  if (spec.page_size != 0) {
    const int64_t pages = spec.batch * pages_per_sequence(spec) + 1;
    return {spec.cache_type(),
            axes_of(REGARD_BSHD),
            {pages, spec.kv_heads(), spec.page_size, dim},
            storage,
            skew};
  }
  return {spec.cache_type(),
          axes_of(spec.layout),
          {spec.packed() ? 1 : spec.batch, spec.kv_heads(), rows, dim},
          storage,
          skew};
}

// A tensor like lse, with `columns` floats for each query. With one column, that axis is left out.
Geometry per_query(const Case& spec, int64_t columns, Storage storage) {
  std::vector<Axis> axes{batch_axis, head_axis, row_axis, column_axis};
  if (columns == 1) axes.pop_back();
  if (spec.packed()) axes.erase(axes.begin());
  return {DType::float32,
          axes,
          {spec.packed() ? 1 : spec.batch, spec.heads, spec.sq, columns},
          storage == Storage::far ? Storage::dense : storage};
}

Geometry table_of(const Case& spec, const Table& table, DType type) {
  if (!table.given()) return {};
  Extents shape{spec.batch, spec.heads, spec.longest_queries(), spec.longest_keys()};
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (table.axes[axis] == '1') shape[axis] = 1;
  }
  return {type, axes_of(REGARD_BHSD), shape, table.storage};
}

Geometry index_list(const Case& spec, const std::vector<int64_t>& values) {
  if (values.empty()) return {};
  return {spec.index_type, {batch_axis}, {std::ssize(values), 1, 1, 1}, spec.index_storage};
}

Geometry index_rows(const Case& spec, int64_t count) {
  if (count == 0) return {};
  return {
      spec.index_type, {batch_axis, column_axis}, {spec.batch, 1, 1, count / spec.batch}, spec.index_storage};
}

void lay_out_blocks(const Case& spec, ByField<Geometry>& all) {
  const Blocks& blocks = spec.blocks;
  all[Field::block_indices] = {
      spec.index_type,
      axes_of(REGARD_BHSD),
      {blocks.axes[0] == '1' ? 1 : spec.batch, blocks.axes[1] == '1' ? 1 : spec.heads,
       ceil_div(spec.longest_queries(), block_tokens), ceil_div(spec.longest_keys(), block_tokens)},
      spec.index_storage};
  if (!blocks.masked) return;
  all[Field::block_mask_indices] = all[Field::block_indices];
  all[Field::block_masks] = {DType::boolean,
                             {head_axis, row_axis, column_axis},
                             {1, block_mask_count, block_tokens, block_tokens},
                             blocks.storage};
}

Geometry relative_table_of(const Case& spec) {
  const auto size = [&](size_t axis, int64_t whole) {
    return spec.relative_bias.axes[axis] == '1' ? 1 : whole;
  };
  return {DType::float32,
          {batch_axis, head_axis, column_axis},
          {size(0, spec.batch), size(1, spec.heads), 1, size(2, spec.sq + spec.key_capacity() - 1)},
          spec.relative_bias.storage};
}

void lay_out_options(const Case& spec, ByField<Geometry>& all) {
  using enum Field;
  const Geometry per_head{DType::float32, {head_axis}, {1, spec.heads, 1, 1}, spec.index_storage};
  all[mask] = table_of(spec, spec.mask, DType::boolean);
  all[bias] = table_of(spec, spec.bias, spec.float32_bias ? DType::float32 : spec.dtype);
  if (spec.blocks.given()) lay_out_blocks(spec, all);
  if (spec.relative_bias.given()) all[relative_bias] = relative_table_of(spec);
  if (spec.floats != 0)
    all[score_floats] = {DType::float32, {column_axis}, {1, 1, 1, spec.floats}, spec.index_storage};
  if (spec.integers != 0)
    all[score_integers] = {spec.index_type, {column_axis}, {1, 1, 1, spec.integers}, spec.index_storage};
  if (spec.drafts != 0)
    all[draft_mask] = {
        DType::boolean, {batch_axis, row_axis, column_axis}, {spec.batch, 1, spec.drafts, spec.drafts}};
  if (spec.sinks) all[sinks] = per_head;
  if (spec.slopes == Slopes::by_head) all[slopes] = per_head;
  if (spec.slopes == Slopes::by_batch_and_head) {
    all[slopes] = {
        DType::float32, {batch_axis, head_axis}, {spec.batch, spec.heads, 1, 1}, spec.index_storage};
  }
  if (!spec.descales.empty()) {
    all[k_descale] = all[v_descale] = {
        DType::float32,
        {batch_axis, head_axis},
        {spec.descales[0] == '1' ? 1 : spec.batch, spec.descales[1] == '1' ? 1 : spec.kv_heads(), 1, 1},
        spec.index_storage};
  }
  if (spec.e4m3_queries) all[q_descale] = all[k_descale];
  all[lengths_q] = index_list(spec, spec.queries.lengths);
  all[lengths_kv] = index_list(spec, spec.keys.lengths);
  all[offsets_q] = index_list(spec, spec.queries.offsets);
  all[offsets_kv] = index_list(spec, spec.keys.offsets);
  all[ids_q] = index_rows(spec, std::ssize(spec.queries.ids));
  all[ids_kv] = index_rows(spec, std::ssize(spec.keys.ids));
  all[positions_q] = index_rows(spec, std::ssize(spec.queries.positions));
  all[positions_kv] = index_rows(spec, std::ssize(spec.keys.positions));
  if (spec.page_size != 0) all[page_table] = index_rows(spec, spec.batch * pages_per_sequence(spec));
  if (spec.state_on_device) all[rng_state] = {DType::int64, {batch_axis}, {2, 1, 1, 1}};
}

void lay_out_backward(const Case& spec, ByField<Geometry>& all) {
  using enum Field;
  all[stats] = per_query(spec, 2, Storage::dense);
  all[dout] = query_rows(spec, spec.dim_v, spec.dout.storage);
  if (spec.dlse) all[dlse] = per_query(spec, 1, spec.dout.storage);
  if (spec.wants('q')) all[dq] = result_like(all[q], spec.q.storage);
  if (spec.wants('k')) all[dk] = result_like(all[k], spec.k.storage);
  if (spec.wants('v')) all[dv] = result_like(all[v], spec.v.storage);
  if (spec.wants('b') && spec.bias.given()) all[dbias] = result_like(all[bias], spec.bias.storage);
  if (spec.wants('b') && spec.relative_bias.given())
    all[drelative_bias] = result_like(all[relative_bias], spec.relative_bias.storage);
  if (spec.wants('b')) all[dscore_floats] = all[score_floats];
  if (spec.wants('s') && spec.sinks) all[dsinks] = all[sinks];
}

void lay_out_tangents(const Case& spec, ByField<Geometry>& all) {
  using enum Field;
  if (spec.moves('q')) all[tq] = all[q];
  if (spec.moves('k')) all[tk] = all[k];
  if (spec.moves('v')) all[tv] = all[v];
  if (spec.moves('b')) all[tbias] = all[bias];
  if (spec.moves('s')) all[tsinks] = all[sinks];
  all[tout] = all[out];
  all[tlse] = per_query(spec, 1, writable(spec.out));
}

void set_options(const Case& spec, regard_problem& problem) {
  problem.layout = spec.layout;
  problem.align = spec.align;
  problem.shift = spec.shift;
  problem.causal = spec.causal;
  problem.has_scale = spec.scale.has_value();
  problem.scale = spec.scale.value_or(0);
  problem.has_softcap = spec.softcap.has_value();
  problem.softcap = spec.softcap.value_or(0);
  problem.has_window_left = spec.left.has_value();
  problem.window_left = spec.left.value_or(0);
  problem.has_window_right = spec.right.has_value();
  problem.window_right = spec.right.value_or(0);
  problem.max_seqlen_q = spec.queries.hint;
  problem.max_seqlen_kv = spec.keys.hint;
  problem.precision = spec.eight_bit_precision ? REGARD_PRECISION_8BIT : REGARD_PRECISION_DEFAULT;
  problem.score_function = spec.function.text().c_str();
  problem.dropout_p = spec.dropout;
  std::copy(spec.dropout_origin.begin(), spec.dropout_origin.end(), problem.dropout_origin);
  if (!spec.state_on_device) {
    problem.dropout_seed = random_state_of(spec)[0];
    problem.dropout_offset = random_state_of(spec)[1];
  }
}

// The structs' tensors, in the order of `Field`.
std::array<regard_tensor*, field_count> fields_of(Arguments& arguments) {
  auto& [p, o, g, t] = arguments;
  // clang-format off
  return {&p.q, &p.k, &p.v, &p.mask, &p.bias, &p.alibi_slopes, &p.sinks, &p.seqlens_q, &p.seqlens_kv,
          &p.cu_seqlens_q, &p.cu_seqlens_kv, &p.segment_ids_q, &p.segment_ids_kv, &p.segment_pos_q,
          &p.segment_pos_kv, &p.page_table, &p.draft_mask, &p.rng_state, &g.dout, &g.dlse,
          &p.k_descale, &p.v_descale, &t.tq, &t.tk, &t.tv, &t.tbias, &t.tsinks,
          &p.q_descale, &p.block_indices, &p.block_mask_indices, &p.block_masks, &p.relative_bias,
          &p.score_floats, &p.score_integers,
          &o.out, &o.lse, &o.stats, &o.max_scores, &t.tout, &t.tlse, &g.dq, &g.dk, &g.dv, &g.dbias, &g.dsinks,
          &g.drelative_bias, &g.dscore_floats};
  // clang-format on
}

}  // namespace

const char* name_of_result(Field field) {
  constexpr std::array names{"out", "lse", "stats", "max_scores", "tout",           "tlse",         "dq",
                             "dk",  "dv",  "dbias", "dsinks",     "drelative_bias", "dscore_floats"};
  return names.at(static_cast<size_t>(field) - static_cast<size_t>(Field::out));
}

ByField<Geometry> lay_out(const Case& spec) {
  ByField<Geometry> all;
  all[Field::q] = query_rows(spec, spec.dim, spec.q.storage);
  if (spec.e4m3_queries)
    all[Field::q] = {DType::e4m3, all[Field::q].axes, all[Field::q].shape, spec.q.storage};
  all[Field::k] = key_rows(spec, spec.skv, spec.dim, spec.k.storage, 2);
  all[Field::v] =
      key_rows(spec, spec.skv + (spec.flaw == Flaw::extra_value ? 1 : 0), spec.dim_v, spec.v.storage, 3);
  if (spec.v_in_k) (all[Field::v] = all[Field::k]).shape[column_axis] = spec.dim_v;
  all[Field::out] = query_rows(spec, spec.dim_v, writable(spec.out));
  if (spec.lse) all[Field::lse] = per_query(spec, 1, writable(spec.out));
  if (spec.max_scores) all[Field::max_scores] = per_query(spec, 1, writable(spec.out));
  lay_out_options(spec, all);
  if (spec.has_tangents()) lay_out_tangents(spec, all);
  if (spec.has_backward()) lay_out_backward(spec, all);
  return all;
}

std::array<int64_t, 2> random_state_of(const Case& spec) {
  return {static_cast<int64_t>(mix(spec.seed, "seed")), static_cast<int64_t>(mix(spec.seed, "offset"))};
}

Arguments::Arguments(const Case& spec, regard_device device, const ByField<std::byte*>& buffers) {
  problem.struct_size = sizeof problem;
  outputs.struct_size = sizeof outputs;
  gradients.struct_size = sizeof gradients;
  tangents.struct_size = sizeof tangents;
  problem.device = device;
  set_options(spec, problem);
  const ByField<Geometry> geometries = lay_out(spec);
  const auto fields = fields_of(*this);
  for (size_t field = 0; field < field_count; ++field) {
    *fields[field] = geometries.items[field].describe(buffers.items[field]);
  }
  if (spec.v_in_k) problem.v.data = problem.k.data;
}

}  // namespace regard::conformance
