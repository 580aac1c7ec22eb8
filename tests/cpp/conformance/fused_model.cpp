#include "conformance/fused_model.hpp"

#include <cmath>
#include <numeric>
#include <utility>

#include "conformance/block.hpp"
#include "conformance/eight_bits.hpp"
#include "conformance/random.hpp"

namespace regard::conformance {
namespace {

using Row = std::vector<float>;
using Values = std::span<const float>;

float dot(Values a, Values b) { return std::inner_product(a.begin(), a.end(), b.begin(), 0.0F); }

void add_scaled(std::span<float> sum, float factor, Values row) {
  for (size_t d = 0; d < sum.size(); ++d) sum[d] += factor * row[d];
}

// Not by a mask, which g++ 12.2 drops when it optimises.
float with_bits_cut(float value, int bits) {
  int exponent = 0;
  const float fraction = std::frexp(value, &exponent);
  return std::ldexp(std::trunc(std::ldexp(fraction, 24 - bits)), exponent - 24 + bits);
}

// The tensor cores' sum of e4m3 products, which cuts each term to the last place of the largest.
float short_sum(float sum, Values terms) {
  float largest = std::abs(sum);
  for (const float term : terms) largest = std::max(largest, std::abs(term));
  if (largest == 0) return 0;
  const float place = std::ldexp(1.0F, std::ilogb(largest) - eight_bits::accumulator_bits);
  const auto cut = [&](float term) { return static_cast<int>(term / place); };
  int places = cut(sum);
  for (const float term : terms) places += cut(term);
  return with_bits_cut(static_cast<float>(places) * place, 23 - eight_bits::accumulator_bits);
}

constexpr int64_t terms_per_instruction = 32;

float short_dot(Values a, Values b) {
  Row terms(a.size());
  std::ranges::transform(a, b, terms.begin(), std::multiplies{});
  float sum = 0;
  for (int64_t first = 0; first < std::ssize(terms); first += terms_per_instruction)
    sum = short_sum(sum,
                    Values(terms).subspan(first, std::min(terms_per_instruction, std::ssize(terms) - first)));
  return sum;
}

// A row more, of larger values, moves each channel's grid off the baseline's.
Matrix<float> values_on_another_grid(const Matrix<float>& rows) {
  Matrix<float> more(rows.rows() + 1, rows.columns());
  for (int64_t j = 0; j < rows.rows(); ++j) {
    for (int64_t d = 0; d < rows.columns(); ++d) {
      more[j][d] = rows[j][d];
      more[rows.rows()][d] = std::max(more[rows.rows()][d], 1.1F * std::abs(rows[j][d]));
    }
  }
  return eight_bits::rounded_values(more);
}

class Model {
 public:
  Model(const Inputs& inputs, Shortcut shortcut)
      : inputs_(inputs), spec_(inputs.spec()), shortcut_(shortcut) {
    for (const Field field : result_fields) {
      const Geometry& result = geometries_[field];
      if (result.given()) sums_[field] = Tensor({DType::float32, result.axes, result.shape}, std::byte{0});
    }
    for (Tensor* rows : {&sums_[Field::lse], &sums_[Field::max_scores]})
      rows->for_each_row([&](RowIndex at) { rows->write(at, Row{-infinity}); });
  }

  void add_head(const KeyHead& keys) {
    dk_ = Matrix<float>(keys.k.rows(), spec_.dim);
    dv_ = Matrix<float>(keys.k.rows(), spec_.dim_v);
    if (spec_.eight_bit_precision) round_to_eight_bits(keys);
    for (int64_t member = 0; member < spec_.group; ++member) {
      for (const auto& queries : query_groups(inputs_, keys.sequence)) {
        const Block block(inputs_, keys.sequence, keys.kv_head * spec_.group + member, queries);
        for (int64_t row = 0; row < block.rows(); ++row) add_query(keys, block, row);
      }
    }
    for (int64_t j = 0; j < keys.k.rows(); ++j) {
      add(Field::dk, inputs_.key_row(keys.sequence, keys.kv_head, j), dk_[j]);
      add(Field::dv, inputs_.key_row(keys.sequence, keys.kv_head, j), dv_[j]);
    }
  }

  ByField<Tensor> results() const {
    ByField<Tensor> all;
    for (const Field field : result_fields) {
      all[field] = Tensor(geometries_[field], poison);
      Row row(all[field].columns());
      all[field].for_each_row([&](RowIndex at) {
        sums_[field].read(at, row);
        all[field].write(at, row);
      });
    }
    return all;
  }

 private:
  struct Query {
    Row x, cap_slope, out;
    float max = -infinity, sum = 0;
    Row ts, centred, tout;  // the tangents of the scaled scores, of x less tlse, and of out
    float tlse = 0;
  };

  void round_to_eight_bits(const KeyHead& keys) {
    Case rounding = spec_;
    if (shortcut_ == Shortcut::uncentred_keys) rounding.softcap = 1;
    k8_ = eight_bits::rounded_keys(rounding, keys.k);
    v8_ = values_on_another_grid(keys.v);
  }

  float dot_product(const KeyHead& keys, Values q, int64_t j) const {
    if (!spec_.eight_bit_precision) return spec_.e4m3_queries ? short_dot(q, keys.k[j]) : dot(q, keys.k[j]);
    const float step = 1.05F * eight_bits::int8_step(q);
    float sum = 0;
    for (size_t d = 0; d < q.size() && step != 0; ++d) sum += std::nearbyint(q[d] / step) * k8_.values[j][d];
    return sum * step + dot(q, k8_.mean);
  }

  float narrow(float value) const { return rounded(spec_.dtype, value); }

  float exponential(float x, float max) const {
    if (x == -infinity) return 0;
    const float error = noise_from(mix(0, bits_as<uint32_t>(x - max))) / 3.5F;
    return std::exp2((x - max) * log2_e) *
           (1 + error * (shortcut_ == Shortcut::rough_exp ? 0x1p-13F : 0x1p-22F));
  }

  Query score(const KeyHead& keys, const Block& block, int64_t row) const {
    Query query{Row(block.keys(), -infinity), Row(block.keys(), 1), Row(spec_.dim_v)};
    Row q(block.q[row].begin(), block.q[row].end());
    for (float& value : q) value = with_bits_cut(value, shortcut_ == Shortcut::tf32_scores ? 13 : 0);
    for (int64_t j = 0; j < block.keys(); ++j) {
      if (!block.sees(row, j)) continue;
      float x = dot_product(keys, q, j) * spec_.scale_or_default();
      if (spec_.softcap) {
        const float squashed = std::tanh(x / static_cast<float>(*spec_.softcap));
        query.cap_slope[j] = 1 - squashed * squashed;
        x = static_cast<float>(*spec_.softcap) * squashed;
      }
      query.x[j] = x + block.bias[row][j] - block.penalty[row][j];
    }
    return query;
  }

  void forward(const KeyHead& keys, const Block& block, int64_t row, Query& query) const {
    constexpr int64_t tile = 64;
    query.max = block.sink;
    query.sum = block.sink == -infinity ? 0 : 1;
    for (int64_t first = 0; first < block.keys(); first += tile) {
      const int64_t end = std::min(first + tile, block.keys());
      const float max =
          std::max(query.max, *std::max_element(query.x.begin() + first, query.x.begin() + end));
      const float rescale = exponential(query.max, max);
      if (shortcut_ != Shortcut::stale_sum || rescale < 0.95F) query.sum *= rescale;
      for (float& value : query.out) value *= rescale;
      query.max = max;
      for (int64_t j = first; j < end; ++j) {
        const float weight = exponential(query.x[j], max);
        query.sum += weight;
        if (block.keep[row][j] == 0) continue;
        add_scaled(query.out,
                   shortcut_ == Shortcut::truncated_weights ? with_bits_cut(weight, 16) : narrow(weight),
                   keys.v[j]);
        if (shortcut_ == Shortcut::narrow_sums)
          std::ranges::transform(query.out, query.out.begin(), [&](float x) { return narrow(x); });
      }
    }
    const auto keep_scale = static_cast<float>(spec_.dropout < 1 ? 1 / (1 - spec_.dropout) : 0);
    for (float& value : query.out) value = query.sum == 0 ? 0 : narrow(value * (keep_scale / query.sum));
  }

  void forward_in_eight_bits(const KeyHead& keys, const Block& block, int64_t row, Query& query) const {
    constexpr float largest_weight = 300;
    const Matrix<float>& v = spec_.eight_bit_precision ? v8_ : keys.v;
    query.max = block.sink;
    for (const float x : query.x) query.max = std::max(query.max, x);
    query.sum = exponential(block.sink, query.max);
    Row recent(spec_.dim_v);
    for (int64_t first = 0; first < block.keys(); first += terms_per_instruction) {
      const int64_t count = std::min(terms_per_instruction, block.keys() - first);
      Row weights(count);
      Row terms(count);
      for (int64_t n = 0; n < count; ++n) {
        const float weight = exponential(query.x[first + n], query.max);
        query.sum += weight;
        weights[n] = Float8::from(weight * largest_weight).value() * block.keep[row][first + n];
      }
      for (int64_t d = 0; d < spec_.dim_v; ++d) {
        for (int64_t n = 0; n < count; ++n) terms[n] = weights[n] * v[first + n][d];
        recent[d] = short_sum(recent[d], terms);
      }
      if (shortcut_ == Shortcut::never_promoted || (first + count) % eight_bits::keys_between_promotions != 0)
        continue;
      add_scaled(query.out, 1, std::exchange(recent, Row(spec_.dim_v)));
    }
    add_scaled(query.out, 1, recent);
    for (float& value : query.out) value = query.sum == 0 ? 0 : narrow(value / (largest_weight * query.sum));
  }

  void add_query(const KeyHead& keys, const Block& block, int64_t row) {
    const RowIndex at = inputs_.query_row(block.sequence, block.head, block.queries[row]);
    Query query = score(keys, block, row);
    spec_.has_eight_bit_products() ? forward_in_eight_bits(keys, block, row, query)
                                   : forward(keys, block, row, query);
    if (query.sum == 0) return;
    const float lse = query.max + std::log(query.sum);
    add(Field::out, at, query.out);
    if (spec_.lse) sums_[Field::lse].write(at, Row{lse});

    if (spec_.max_scores && block.keys() > 0)
      sums_[Field::max_scores].write(at, Row{std::ranges::max(query.x)});
    if (spec_.has_eight_bit_products()) return;
    if (!spec_.has_tangents()) return backward(keys, block, row, at, query);
    follow_tangents(keys, block, row, query);
    add(Field::tout, at, query.tout);
    add(Field::tlse, at, Row{query.tlse});
    second_pass(keys, block, row, at, query);
  }

  float weight_of(const Query& query, float x) const {
    return shortcut_ == Shortcut::lse_for_backward ? exponential(x, query.max + std::log(query.sum))
                                                   : exponential(x, query.max) / query.sum;
  }

  void backward(const KeyHead& keys, const Block& block, int64_t row, RowIndex at, const Query& query) {
    const float delta = dot(block.dout[row], query.out) - block.dlse[row];
    Row dq(spec_.dim);
    Row dx(block.keys());
    for (int64_t j = 0; j < block.keys(); ++j) {
      if (!block.sees(row, j)) continue;
      const float weight = weight_of(query, query.x[j]);
      const float unrounded = weight * (dot(block.dout[row], keys.v[j]) * block.keep[row][j] - delta);
      const float ds = narrow(unrounded * query.cap_slope[j]) * spec_.scale_or_default();
      dx[j] = narrow(unrounded);
      add_scaled(dq, ds, keys.k[j]);
      add_scaled(dk_[j], ds, block.q[row]);
      add_scaled(dv_[j], narrow(weight) * block.keep[row][j], block.dout[row]);
    }
    add(Field::dq, at, dq);
    add_to_terms(block, row, dx, -weight_of(query, block.sink) * delta);
  }

  void follow_tangents(const KeyHead& keys, const Block& block, int64_t row, Query& query) const {
    query.ts = query.centred = Row(block.keys());
    query.tlse = weight_of(query, block.sink) * block.tsink;
    for (int64_t j = 0; j < block.keys(); ++j) {
      if (!block.sees(row, j)) continue;
      query.ts[j] =
          (dot(block.tq[row], keys.k[j]) + dot(block.q[row], keys.tk[j])) * spec_.scale_or_default();
      query.centred[j] = query.ts[j] * query.cap_slope[j] + block.tbias[row][j];
      query.tlse += weight_of(query, query.x[j]) * query.centred[j];
    }
    query.tout = Row(spec_.dim_v);
    for (int64_t j = 0; j < block.keys(); ++j) {
      if (!block.sees(row, j)) continue;
      const float weight = weight_of(query, query.x[j]);
      query.centred[j] -= query.tlse;
      add_scaled(query.tout, narrow(weight * query.centred[j]) * block.keep[row][j], keys.v[j]);
      add_scaled(query.tout, narrow(weight) * block.keep[row][j], keys.tv[j]);
    }
    for (float& value : query.tout) value = narrow(value);
  }

  void second_pass(const KeyHead& keys, const Block& block, int64_t row, RowIndex at, const Query& query) {
    const Values dout = block.dout[row];
    const float delta = dot(dout, query.out) - block.dlse[row];
    const float tdelta = dot(dout, query.tout);
    const auto cap = static_cast<float>(spec_.softcap.value_or(0));
    Row dq(spec_.dim);
    Row tdx(block.keys());
    for (int64_t j = 0; j < block.keys(); ++j) {
      if (!block.sees(row, j)) continue;
      const float weight = weight_of(query, query.x[j]);
      const float keep = block.keep[row][j];
      const float dx = weight * (dot(dout, keys.v[j]) * keep - delta);
      const float unrounded = query.centred[j] * dx + weight * (dot(dout, keys.tv[j]) * keep - tdelta);
      const float score = dot(block.q[row], keys.k[j]) * spec_.scale_or_default();
      const float bend = cap == 0 ? 0 : -2 * std::tanh(score / cap) / cap * query.ts[j];
      const float ds = narrow(dx * query.cap_slope[j]) * spec_.scale_or_default();
      const float tds = narrow((unrounded + bend * dx) * query.cap_slope[j]) * spec_.scale_or_default();
      tdx[j] = narrow(unrounded);
      add_scaled(dq, tds, keys.k[j]);
      add_scaled(dq, ds, keys.tk[j]);
      add_scaled(dk_[j], tds, block.q[row]);
      add_scaled(dk_[j], ds, block.tq[row]);
      add_scaled(dv_[j], narrow(weight * query.centred[j]) * keep, dout);
    }
    add(Field::dq, at, dq);
    add_to_terms(block, row, tdx,
                 -weight_of(query, block.sink) * ((block.tsink - query.tlse) * delta + tdelta));
  }

  void add_to_terms(const Block& block, int64_t row, Row dx, float dsink) {
    Row by_distance(sums_[Field::drelative_bias].columns());
    for (int64_t j = 0; j < block.keys() && !by_distance.empty(); ++j)
      by_distance[(j - block.queries[row] + spec_.sq - 1) % std::ssize(by_distance)] += dx[j];
    add(Field::drelative_bias, {block.sequence, block.head}, by_distance);
    if (sums_[Field::dbias].columns() == 1) dx = {std::accumulate(dx.begin(), dx.end(), 0.0F)};
    add(Field::dbias, {block.sequence, block.head, block.queries[row]}, dx);
    add(Field::dsinks, {0, block.head}, Row{dsink});
  }

  void add(Field field, RowIndex at, Values values) {
    if (!sums_[field].given()) return;
    Row sum(values.size());
    sums_[field].read(at, sum);
    add_scaled(sum, 1, values);
    sums_[field].write(at, sum);
  }

  const Inputs& inputs_;
  const Case& spec_;
  Shortcut shortcut_;
  ByField<Geometry> geometries_ = lay_out(spec_);
  ByField<Tensor> sums_;
  Matrix<float> dk_, dv_, v8_;
  eight_bits::RoundedKeys k8_;
};

}  // namespace

ByField<Tensor> run_fused_model(const Inputs& inputs, Shortcut shortcut) {
  Model model(inputs, shortcut);
  for (int64_t sequence = 0; sequence < inputs.spec().batch; ++sequence) {
    for (int64_t head = 0; head < inputs.spec().kv_heads(); ++head)
      model.add_head(KeyHead(inputs, sequence, head));
  }
  return model.results();
}

}  // namespace regard::conformance
