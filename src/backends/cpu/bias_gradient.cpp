#include "backends/cpu/bias_gradient.hpp"

#include <algorithm>
#include <cmath>

namespace regard::cpu {
namespace {

// Sums a gradient that is small enough to hold whole, in float64.
class SmallGradient {
 public:
  SmallGradient(const View& view, Shape shape)
      : view_(view),
        shape_(shape),
        sums_(view.given() ? int64_t{shape.batch} * shape.heads * shape.rows * shape.columns : 0) {}

  void add(int32_t batch, int32_t head, int32_t i, int32_t j, double value) {
    if (sums_.empty()) return;
    const auto along = [](int32_t index, int32_t size) { return size == 1 ? int64_t{0} : index; };
    const int64_t plane = along(batch, shape_.batch) * shape_.heads + along(head, shape_.heads);
    sums_[(plane * shape_.rows + along(i, shape_.rows)) * shape_.columns + along(j, shape_.columns)] += value;
  }

  void write() const {
    for (int64_t n = 0; n < std::ssize(sums_); ++n) {
      const int64_t row = n / shape_.columns;
      const int64_t plane = row / shape_.rows;
      view_.store(
          view_.offset(plane / shape_.heads, plane % shape_.heads, row % shape_.rows, n % shape_.columns),
          static_cast<float>(sums_[n]));
    }
  }

 private:
  View view_;
  Shape shape_;
  std::vector<double> sums_;
};

int64_t key_pitch(const Entry& entry) { return round_up<int64_t>(entry.keys(), line_floats); }

}  // namespace

BiasForm bias_form_of(const Gradients& gradients) {
  if (!gradients.dbias.given()) return BiasForm::none;
  if (gradients.bias_shape.columns == 1) return BiasForm::by_query;
  return gradients.bias_shape.rows == 1 ? BiasForm::by_key : BiasForm::by_pair;
}

BiasCell::BiasCell(Scratch& scratch, const Call& call, int32_t batch, Interval kv_heads, Interval queries,
                   Interval keys)
    : dbias_(call.gradients.dbias), batch_(batch), queries_(queries), keys_(keys) {
  const bool shared = call.gradients.bias_shape.heads == 1;
  const int32_t group = call.problem.group;
  heads_ = shared ? Interval{0, 1} : Interval{kv_heads.begin * group, kv_heads.end * group};
  if (sums_in_place(dbias_)) {
    sums_ = {dbias_.at<float>(dbias_.offset(batch, 0)), dbias_.head_stride, dbias_.row_stride};
    for (int32_t head = heads_.begin; head < heads_.end; ++head) {
      for (int32_t i = queries.begin; i < queries.end; ++i)
        std::fill_n(sums_.at(head, i, keys.begin), keys.size(), 0.0F);
    }
    return;
  }
  const int64_t pitch = pitch_for(keys.size());
  const int64_t plane = pitch * queries.size();
  sums_ = {scratch.take_zeros<float>(plane * heads_.size()),
           shared ? 0 : plane,
           pitch,
           heads_.begin,
           queries.begin,
           keys.begin};
}

void BiasCell::write(const Kernels& kernels) const {
  if (sums_in_place(dbias_)) return;
  for (int32_t head = heads_.begin; head < heads_.end; ++head) {
    for (int32_t i = queries_.begin; i < queries_.end; ++i) {
      kernels.write_row(dbias_, dbias_.offset(batch_, head, i, keys_.begin), sums_.at(head, i, keys_.begin),
                        keys_.size(), 1);
    }
  }
}

BiasByKey::BiasByKey(const Call& call, const Entries& entries) : call_(call), entries_(entries) {
  int64_t floats = 0;
  for (const Entry& entry : entries.all()) {
    starts_.push_back(floats);
    floats += key_pitch(entry) * call.problem.heads;
  }
  sums_.resize(floats);
}

BiasSums BiasByKey::sums(const Entry& entry) {
  return {.data = sums_.data() + starts_[entry.batch], .head_stride = key_pitch(entry)};
}

void BiasByKey::write() {
  SmallGradient dbias(call_.gradients.dbias, call_.gradients.bias_shape);
  for (const Entry& entry : entries_.all()) {
    const BiasSums own = sums(entry);
    for (int32_t head = 0; head < call_.problem.heads; ++head) {
      for (int32_t j = 0; j < entry.keys(); ++j) dbias.add(entry.batch, head, 0, j, *own.at(head, 0, j));
    }
  }
  dbias.write();
}

// The sink is one more key, whose dP is 0. Over all keys and the sink, a query's dx add up to its dlse.
void write_gradients_from_deltas(const Call& call, const Entries& entries, const float* deltas) {
  const Problem& problem = call.problem;
  const Gradients& gradients = call.gradients;
  const bool by_query = bias_form_of(gradients) == BiasForm::by_query;
  if (!by_query && !gradients.dsinks.given()) return;

  SmallGradient dbias(by_query ? gradients.dbias : View{}, gradients.bias_shape);
  SmallGradient dsinks(gradients.dsinks, {.heads = problem.heads});
  for (const Entry& entry : entries.all()) {
    for (int32_t head = 0; head < problem.heads; ++head) {
      const double sink =
          problem.sinks.given() ? problem.sinks.load(problem.sinks.offset(0, head)) : -infinity;
      for (int32_t i = 0; i < entry.queries(); ++i) {
        const RowStats stats = entry.stats(call.outputs.stats, head, i);
        if (stats.sum == 0) continue;
        const double dsink =
            -std::exp(sink - stats.max) / stats.sum * deltas[entry.row_number(problem.heads, head, i)];
        // A query's dx and dsink add up to dlse, which has no tangent.
        const double dlse = gradients.dlse.given() && call.operation == Operation::backward
                                ? gradients.dlse.load(entry.query_offset(gradients.dlse, head, i))
                                : 0;
        dsinks.add(0, head, 0, 0, dsink);
        dbias.add(entry.batch, head, i, 0, dlse - dsink);
      }
    }
  }
  dbias.write();
  dsinks.write();
}

}  // namespace regard::cpu
