#include "conformance/inputs.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "conformance/random.hpp"
#include "conformance/threads.hpp"

namespace regard::conformance {
namespace {

constexpr int64_t sampled_queries = 96;

// True for the first, the last, and about `wanted` in all. The step is odd, to meet every place in a tile.
bool in_sample(int64_t index, int64_t count, int64_t wanted) {
  return index == count - 1 || index % (count / wanted | 1) == 0;
}

// Visits each index, on several threads if there are enough elements.
void for_each_index(int64_t count, int64_t elements_each, const std::function<void(int64_t)>& visit) {
  const int threads = count * elements_each < 2'000'000 ? 1 : default_threads();
  on_threads(threads, [&](int thread) {
    for (int64_t index = count * thread / threads; index < count * (thread + 1) / threads; ++index)
      visit(index);
  });
}

std::vector<Field> fields_spoiled_by(Flaw flaw) {
  if (flaw == Flaw::lengths) return {Field::lengths_q, Field::lengths_kv};
  if (flaw == Flaw::offsets) return {Field::offsets_q, Field::offsets_kv};
  if (flaw == Flaw::pages) return {Field::page_table};
  if (flaw == Flaw::segments) return {Field::ids_q, Field::ids_kv};
  if (flaw == Flaw::blocks) return {Field::block_indices};
  if (flaw == Flaw::block_masks) return {Field::block_mask_indices};
  return {};
}

// Kernels treat a mask's empty and full parts apart from the rest.
float block_mask_value(const Element& e) {
  constexpr int64_t half = block_tokens / 2;
  const std::array<bool, block_mask_count> visible{e.noise > 0,
                                                   e.noise > 2,
                                                   e.column <= e.row,
                                                   e.row >= half && e.column < half,
                                                   e.row < half || e.column == 77,
                                                   false,
                                                   true};
  return visible[e.head] ? 1 + std::abs(e.noise) : 0;
}

}  // namespace

Inputs::Inputs(Case described) : spec_(std::move(described)) {
  const ByField<Geometry> geometries = lay_out(spec_);
  for (size_t field = 0; !is_result(static_cast<Field>(field)); ++field) {
    tensors_.items[field] = Tensor(geometries.items[field], spec_.poisoned ? poison : std::byte{0});
  }
  if (spec_.page_size != 0) assign_pages();
  fill_indices();
  if (spec_.blocks.given()) fill_blocks();
  fill_function_tensors();
  spoil_indices();
  for (int64_t sequence = 0; sequence < spec_.batch; ++sequence) {
    fill_queries(sequence);
    fill_keys(sequence);
  }
  fill_table(Field::mask, spec_.mask);
  fill_table(Field::bias, spec_.bias);
  fill_table(Field::tbias, {.values = spec_.key_tangents});
  fill_table(Field::draft_mask, {});
  if (spec_.v_in_k) tensors_[Field::v].buffer = tensors_[Field::k].buffer;
  // Few bits, so that float32 holds their products with the cache.
  const Pattern descales = [](const Element& e) { return std::round(std::exp2(3 + e.noise / 2) + 1) / 16; };
  for (const Field field : {Field::q_descale, Field::k_descale, Field::v_descale})
    fill_whole(field, spec_.descale_values ? spec_.descale_values : descales);
  fill_whole(Field::relative_bias, spec_.relative_bias.values);
  fill_whole(Field::block_masks, block_mask_value);
  fill_whole(Field::tsinks, {});
  fill_whole(Field::slopes, [](const Element& e) { return std::exp2(e.noise - 4); });
  if (spec_.sinks) fill_whole(Field::sinks, *spec_.sinks);
}

RowIndex Inputs::query_row(int64_t sequence, int64_t head, int64_t index) const {
  return {spec_.packed() ? 0 : sequence, head, spec_.query_span(sequence).first + index};
}

RowIndex Inputs::key_row(int64_t sequence, int64_t kv_head, int64_t index) const {
  if (spec_.page_size == 0) {
    return {spec_.packed() ? 0 : sequence, kv_head, spec_.key_span(sequence).first + index};
  }
  const int64_t page = pages_[sequence * tensors_[Field::page_table].columns() + index / spec_.page_size];
  return {page, kv_head, index % spec_.page_size};
}

bool Inputs::checks_head(int64_t sequence, int64_t kv_head) const {
  if (!spec_.sampled) return true;
  constexpr int64_t pairs_to_check = 400'000;
  const int64_t pairs =
      spec_.group * std::clamp<int64_t>(spec_.sq, 1, sampled_queries) * (spec_.skv + spec_.dim);
  return in_sample(sequence * spec_.kv_heads() + kv_head, spec_.batch * spec_.kv_heads(),
                   std::max<int64_t>(pairs_to_check / pairs, 2));
}

bool Inputs::checks_query(int64_t sequence, int64_t index) const {
  return !spec_.sampled || in_sample(index, spec_.query_span(sequence).length, sampled_queries);
}

// Pages come in any order. Page 0, which a kernel reads in place of a bad one, is never used.
void Inputs::assign_pages() {
  pages_.resize(spec_.batch * tensors_[Field::page_table].columns());
  std::iota(pages_.begin(), pages_.end(), 1);
  Random(spec_.seed).shuffle(pages_);
}

void Inputs::fill_indices() {
  tensors_[Field::lengths_q].write_indices(spec_.queries.lengths);
  tensors_[Field::lengths_kv].write_indices(spec_.keys.lengths);
  tensors_[Field::offsets_q].write_indices(spec_.queries.offsets);
  tensors_[Field::offsets_kv].write_indices(spec_.keys.offsets);
  tensors_[Field::ids_q].write_indices(spec_.queries.ids);
  tensors_[Field::ids_kv].write_indices(spec_.keys.ids);
  tensors_[Field::positions_q].write_indices(spec_.queries.positions);
  tensors_[Field::positions_kv].write_indices(spec_.keys.positions);
  tensors_[Field::rng_state].write_indices(random_state_of(spec_));

  std::vector<int64_t> table = pages_;
  const int64_t width = tensors_[Field::page_table].columns();
  for (int64_t entry = 0; entry < std::ssize(table); ++entry) {
    const bool unused = entry % width * spec_.page_size >= spec_.key_span(entry / width).length;
    if (unused) table[entry] = spec_.poisoned ? -1 : 0;
  }
  tensors_[Field::page_table].write_indices(table);
}

std::vector<int64_t> Inputs::blocks_seen(int64_t sequence, int64_t head, int64_t query_block) const {
  const Geometry& lists = tensors_[Field::block_indices];
  Random random(mix(mix(spec_.seed, "blocks"), lists.number_of({sequence, head, query_block})));
  std::vector<int64_t> seen(lists.columns(), unlisted);
  for (int64_t& block : seen) {
    if (random.between(1, 100) > spec_.blocks.percent) continue;
    block = spec_.blocks.masked && !random.one_in(3) ? random.between(0, block_mask_count - 1) : whole;
  }
  return seen;
}

// Entries that no kernel may use get bad values: the mask numbers after a row's end, and the rows beyond a
// sequence's length.
void Inputs::fill_blocks() {
  const int64_t nonsense = spec_.poisoned ? 1'000'003 : -1;
  const Geometry& lists = tensors_[Field::block_indices];
  std::vector<int64_t> blocks;
  std::vector<int64_t> masks;
  lists.for_each_row([&](RowIndex at) {
    const bool used =
        lists.shape[batch_axis] != spec_.batch || at.row * block_tokens < spec_.query_span(at.batch).length;
    const size_t end = blocks.size() + lists.columns();
    const std::vector<int64_t> seen = blocks_seen(at.batch, at.head, at.row);
    for (int64_t block = 0; used && block < lists.columns(); ++block) {
      if (seen[block] == unlisted) continue;
      blocks.push_back(block);
      masks.push_back(seen[block]);
    }
    blocks.resize(end, used ? -1 : nonsense);
    masks.resize(end, nonsense);
  });
  tensors_[Field::block_indices].write_indices(blocks);
  tensors_[Field::block_mask_indices].write_indices(masks);
}

void Inputs::fill_function_tensors() {
  fill_whole(Field::score_floats, {});
  floats_.resize(spec_.floats);
  if (spec_.floats != 0) tensors_[Field::score_floats].read({}, floats_);
  Random random(mix(spec_.seed, "integers"));
  integers_.resize(spec_.integers);
  for (int64_t& value : integers_) value = random.between(-3, spec_.floats + 3);
  tensors_[Field::score_integers].write_indices(integers_);
}

void Inputs::spoil_indices() {
  Random random(spec_.seed);
  const int64_t huge = spec_.index_type == DType::int64 ? INT64_MAX : INT32_MAX;
  for (const Field field : fields_spoiled_by(spec_.flaw)) {
    Tensor& tensor = tensors_[field];
    std::vector<int64_t> values(tensor.elements());
    for (int64_t& value : values) {
      value =
          random.pick<int64_t>({-1, -huge - 1, huge, 1'000'003, spec_.skv + 1, random.between(0, spec_.sq)});
    }
    if (!values.empty()) values[0] = random.pick<int64_t>({-1, huge});
    tensor.write_indices(values);
  }
}

void Inputs::fill_row(Field field, const Pattern& pattern, RowIndex at, Element element) {
  if (!tensors_[field].given()) return;
  const uint64_t state =
      mix(mix(mix(mix(spec_.seed, static_cast<uint64_t>(field)), element.batch), element.head), element.row);
  thread_local std::vector<float> row;
  row.resize(element.columns);
  for (element.column = 0; element.column < element.columns; ++element.column) {
    element.noise = noise_from(mix(state, element.column));
    row[element.column] = pattern ? pattern(element) : element.noise;
  }
  tensors_[field].write(at, row);
}

void Inputs::fill_queries(int64_t sequence) {
  const Pattern zero = [](const Element&) { return 0.0F; };
  const Pattern noise;
  const int64_t length = spec_.query_span(sequence).length;
  for_each_index(length, spec_.heads * spec_.dim, [&](int64_t i) {
    if (spec_.pads_query(sequence, i)) return;
    for (int64_t head = 0; head < spec_.heads; ++head) {
      const RowIndex at = query_row(sequence, head, i);
      const bool silent = !checks_query(sequence, i) && checks_head(sequence, head / spec_.group);
      fill_row(Field::q, spec_.q.values, at, {sequence, head, i, 0, length, spec_.dim});
      fill_row(Field::tq, noise, at, {sequence, head, i, 0, length, spec_.dim});
      fill_row(Field::dout, silent ? zero : spec_.dout.values, at,
               {sequence, head, i, 0, length, spec_.dim_v});
      fill_row(Field::dlse, silent ? zero : noise, at, {sequence, head, i, 0, length, 1});
    }
  });
}

void Inputs::fill_keys(int64_t sequence) {
  const int64_t length = spec_.key_span(sequence).length;
  for_each_index(length, spec_.kv_heads() * spec_.dim, [&](int64_t j) {
    if (spec_.pads_key(sequence, j)) return;
    for (int64_t head = 0; head < spec_.kv_heads(); ++head) {
      const RowIndex at = key_row(sequence, head, j);
      fill_row(Field::k, spec_.k.values, at, {sequence, head, j, 0, length, spec_.dim});
      fill_row(Field::v, spec_.v.values, at, {sequence, head, j, 0, length, spec_.dim_v});
      fill_row(Field::tk, spec_.key_tangents, at, {sequence, head, j, 0, length, spec_.dim});
      fill_row(Field::tv, {}, at, {sequence, head, j, 0, length, spec_.dim_v});
    }
  });
}

// A table that sequences share is filled whole. A sequence's own is filled only up to its lengths, and is
// unused where the query or the key has segment id 0.
void Inputs::fill_table(Field field, const Table& table) {
  const Extents& shape = tensors_[field].shape;
  const bool shared = shape[batch_axis] != spec_.batch;
  const Pattern values = [&](const Element& e) {
    const bool unused = (field == Field::bias || field == Field::tbias) && !shared &&
                        ((shape[row_axis] > 1 && spec_.pads_query(e.batch, e.row)) ||
                         (shape[column_axis] > 1 && spec_.pads_key(e.batch, e.column)));
    if (unused) return spec_.poisoned ? std::numeric_limits<float>::quiet_NaN() : 0;
    return table.values ? table.values(e) : e.noise;
  };
  for_each_index(tensors_[field].rows(), tensors_[field].columns(), [&](int64_t number) {
    const RowIndex at = tensors_[field].row_numbered(number);
    const int64_t rows =
        shared ? shape[row_axis] : std::min(shape[row_axis], spec_.query_span(at.batch).length);
    const int64_t columns = shared || field == Field::draft_mask
                                ? shape[column_axis]
                                : std::min(shape[column_axis], spec_.key_span(at.batch).length);
    if (at.row < rows) fill_row(field, values, at, {at.batch, at.head, at.row, 0, rows, columns});
  });
}

void Inputs::fill_whole(Field field, const Pattern& pattern) {
  const Extents& shape = tensors_[field].shape;
  tensors_[field].for_each_row([&](RowIndex at) {
    fill_row(field, pattern, at, {at.batch, at.head, at.row, 0, shape[row_axis], shape[column_axis]});
  });
}

}  // namespace regard::conformance
