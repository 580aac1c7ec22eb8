#include "conformance/block.hpp"

#include <map>

#include "semantics/dropout.hpp"

namespace regard::conformance {
namespace {

// Without segment ids, a sequence is one segment.
struct Segments {
  std::vector<int64_t> ids, positions;
  std::map<int64_t, int64_t> sizes;

  Segments(const Tokens& tokens, int64_t batch, int64_t sequence, int64_t length) {
    const int64_t first = sequence * std::ssize(tokens.ids) / batch;
    for (int64_t index = first; index < first + length; ++index) {
      ids.push_back(tokens.ids.empty() ? 1 : tokens.ids[index]);
      const int64_t earlier = sizes[ids.back()]++;
      positions.push_back(tokens.positions.empty() ? earlier : tokens.positions[index]);
    }
  }
};

int64_t shift_of(const Case& spec, int64_t queries, int64_t keys) {
  if (!spec.queries.positions.empty() || spec.align == REGARD_ALIGN_TOP_LEFT) return 0;
  return spec.align == REGARD_ALIGN_SHIFT ? spec.shift : keys - queries;
}

bool within_reach(const Case& spec, int64_t distance) {
  return !(spec.causal && distance > 0) && !(spec.left && distance < -*spec.left) &&
         !(spec.right && distance > *spec.right);
}

void apply_positions(const Inputs& inputs, Block& block) {
  const Case& spec = inputs.spec();
  Segments queries(spec.queries, spec.batch, block.sequence, spec.query_span(block.sequence).length);
  Segments keys(spec.keys, spec.batch, block.sequence, block.keys());
  const Tensor& slopes = inputs[Field::slopes];
  const float slope = slopes.given() ? slopes.first_of({block.sequence, block.head}) : 0;
  for (int64_t row = 0; row < block.rows(); ++row) {
    const int64_t id = queries.ids[block.queries[row]];
    const int64_t diagonal =
        queries.positions[block.queries[row]] + shift_of(spec, queries.sizes[id], keys.sizes[id]);
    for (int64_t j = 0; j < block.keys(); ++j) {
      const int64_t distance = keys.positions[j] - diagonal;
      block.penalty[row][j] = slope * static_cast<float>(std::abs(distance));
      if (keys.ids[j] != id || !within_reach(spec, distance)) block.bias[row][j] = -infinity;
    }
  }
}

void apply_tables(const Inputs& inputs, Block& block) {
  std::vector<float> mask(block.keys(), 1);
  for (int64_t row = 0; row < block.rows(); ++row) {
    const RowIndex at{block.sequence, block.head, block.queries[row]};
    if (inputs[Field::bias].given()) inputs[Field::bias].read(at, block.bias[row]);
    if (inputs[Field::mask].given()) inputs[Field::mask].read(at, mask);
    for (int64_t j = 0; j < block.keys(); ++j) {
      if (mask[j] == 0) block.bias[row][j] = -infinity;
    }
  }
}

void apply_relative_bias(const Inputs& inputs, Block& block) {
  const Tensor& table = inputs[Field::relative_bias];
  std::vector<float> values(table.columns());
  table.read({block.sequence, block.head}, values);
  for (int64_t row = 0; row < block.rows(); ++row) {
    for (int64_t j = 0; j < block.keys(); ++j)
      block.bias[row][j] += values[(j - block.queries[row] + inputs.spec().sq - 1) % table.columns()];
  }
}

void apply_blocks(const Inputs& inputs, Block& block) {
  std::vector<float> mask(block_tokens);
  for (int64_t row = 0; row < block.rows(); ++row) {
    const int64_t i = block.queries[row];
    const std::vector<int64_t> seen = inputs.blocks_seen(block.sequence, block.head, i / block_tokens);
    for (int64_t first = 0; first < block.keys(); first += block_tokens) {
      const int64_t kind = seen[first / block_tokens];
      std::ranges::fill(mask, kind == Inputs::whole ? 1 : 0);
      if (kind >= 0) inputs[Field::block_masks].read({0, kind, i % block_tokens}, mask);
      for (int64_t j = first; j < std::min(first + block_tokens, block.keys()); ++j) {
        if (mask[j - first] == 0) block.bias[row][j] = -infinity;
      }
    }
  }
}

// Whether a case's function hides a key never depends on the score, so a score of 0 finds the hidden keys.
void apply_hiding_function(Block& block) {
  for (int64_t row = 0; row < block.rows(); ++row) {
    for (int64_t j = 0; j < block.keys(); ++j) {
      if (block.function.at(0, block.place(row, j)).value == -infinity) block.bias[row][j] = -infinity;
    }
  }
}

void read_tangents(const Inputs& inputs, Block& block) {
  block.tq = {block.rows(), inputs.spec().dim};
  block.tbias = {block.rows(), block.keys()};
  for (int64_t row = 0; row < block.rows(); ++row) {
    const int64_t i = block.queries[row];
    if (inputs[Field::tq].given())
      inputs[Field::tq].read(inputs.query_row(block.sequence, block.head, i), block.tq[row]);
    if (inputs[Field::tbias].given())
      inputs[Field::tbias].read({block.sequence, block.head, i}, block.tbias[row]);
  }
  if (inputs[Field::tsinks].given()) block.tsink = inputs[Field::tsinks].first_of({0, block.head});
}

void apply_drafts(const Inputs& inputs, Block& block) {
  const int64_t queries = inputs.spec().query_span(block.sequence).length;
  if (queries > inputs.spec().drafts) return;
  std::vector<float> mask(queries);
  for (int64_t row = 0; row < block.rows(); ++row) {
    inputs[Field::draft_mask].read({block.sequence, 0, block.queries[row]}, mask);
    for (int64_t back = 1; back <= std::min(queries, block.keys()); ++back) {
      if (mask[queries - back] == 0) block.bias[row][block.keys() - back] = -infinity;
    }
  }
}

void apply_dropout(const Case& spec, Block& block) {
  Dropout dropout;
  dropout.set_probability(spec.dropout);
  dropout.seed = random_state_of(spec)[0];
  dropout.offset = random_state_of(spec)[1];
  const PhiloxKey key = dropout.key();
  const auto from_origin = [&](Axis axis, int64_t index) {
    return static_cast<int32_t>(spec.dropout_origin[axis] + index);
  };
  for (int64_t row = 0; row < block.rows(); ++row) {
    for (int64_t j = 0; j < block.keys(); ++j) {
      const bool kept =
          !dropout.active || !block.sees(row, j) ||
          dropout.keep(key, from_origin(batch_axis, block.sequence), from_origin(head_axis, block.head),
                       from_origin(row_axis, block.queries[row]), from_origin(column_axis, j));
      block.keep[row][j] = kept ? dropout.keep_scale : 0;
    }
  }
}

}  // namespace

KeyHead::KeyHead(const Inputs& inputs, int64_t of_sequence, int64_t of_kv_head)
    : sequence(of_sequence),
      kv_head(of_kv_head),
      k(inputs.spec().key_span(sequence).length, inputs.spec().dim),
      v(k.rows(), inputs.spec().dim_v),
      tk(inputs.spec().has_tangents() ? k.rows() : 0, k.columns()),
      tv(tk.rows(), v.columns()) {
  const auto read = [&](Field field, Matrix<float>& to, int64_t j, const Tensor& descale = {}) {
    if (!inputs[field].given()) return;
    inputs[field].read(inputs.key_row(sequence, kv_head, j), to[j]);
    if (!descale.given()) return;
    for (float& value : to[j]) value *= descale.first_of({sequence, kv_head});
  };
  for (int64_t j = 0; j < k.rows(); ++j) {
    if (inputs.spec().pads_key(sequence, j)) continue;
    read(Field::k, k, j, inputs[Field::k_descale]);
    read(Field::v, v, j, inputs[Field::v_descale]);
    read(Field::tk, tk, j);
    read(Field::tv, tv, j);
  }
}

Block::Block(const Inputs& inputs, int64_t of_sequence, int64_t of_head, std::vector<int64_t> of_queries)
    : sequence(of_sequence),
      head(of_head),
      queries(std::move(of_queries)),
      q(std::ssize(queries), inputs.spec().dim),
      dout(q.rows(), inputs.spec().dim_v),
      dlse(q.rows()),
      bias(q.rows(), inputs.spec().key_span(sequence).length),
      penalty(rows(), keys()),
      keep(rows(), keys()),
      function(inputs.function()) {
  const Tensor& descales = inputs[Field::q_descale];
  const float descale = descales.given() ? descales.first_of({sequence, head / inputs.spec().group}) : 1;
  for (int64_t row = 0; row < rows(); ++row) {
    const RowIndex at = inputs.query_row(sequence, head, queries[row]);
    inputs[Field::q].read(at, q[row]);
    for (float& value : q[row]) value *= descale;
    if (inputs[Field::dout].given()) inputs[Field::dout].read(at, dout[row]);
    if (inputs[Field::dlse].given()) dlse[row] = inputs[Field::dlse].first_of(at);
  }
  if (inputs[Field::sinks].given()) sink = inputs[Field::sinks].first_of({0, head});
  if (inputs.spec().has_tangents()) read_tangents(inputs, *this);
  apply_tables(inputs, *this);
  if (inputs.spec().relative_bias.given()) apply_relative_bias(inputs, *this);
  if (inputs.spec().blocks.given()) apply_blocks(inputs, *this);
  if (inputs.spec().function.can_hide() && !inputs.spec().softcap) apply_hiding_function(*this);
  apply_drafts(inputs, *this);
  apply_positions(inputs, *this);
  apply_dropout(inputs.spec(), *this);
}

std::vector<std::vector<int64_t>> query_groups(const Inputs& inputs, int64_t sequence) {
  constexpr size_t group_size = 64;
  const Case& spec = inputs.spec();
  std::vector<std::vector<int64_t>> groups;
  for (int64_t i = 0; i < spec.query_span(sequence).length; ++i) {
    if (spec.pads_query(sequence, i) || !inputs.checks_query(sequence, i)) continue;
    if (groups.empty() || groups.back().size() == group_size) groups.emplace_back();
    groups.back().push_back(i);
  }
  return groups;
}

}  // namespace regard::conformance
