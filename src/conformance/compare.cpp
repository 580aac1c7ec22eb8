#include "conformance/compare.hpp"

#include <cstring>

#include "base/error.hpp"

namespace regard::conformance {
namespace {

// The wrong elements of one tensor. The box round them usually points at a tile or a fragment.
class Mistakes {
 public:
  void add(RowIndex at, int64_t column, double got, double wanted, double bound) {
    const Extents place{at.batch, at.head, at.row, column};
    for (size_t axis = 0; axis < place.size(); ++axis) {
      low_[axis] = count_ == 0 ? place[axis] : std::min(low_[axis], place[axis]);
      high_[axis] = std::max(high_[axis], place[axis]);
    }
    const double error = std::isnan(got - wanted) ? infinity : std::abs(got - wanted);
    if (count_++ == 0 || error > error_) {
      error_ = error;
      worst_ = place;
      values_ = {got, wanted, bound};
    }
    if (std::isnan(got)) ++nans_;
  }

  std::string describe(Field field, const Geometry& tensor) const {
    if (count_ == 0) return {};
    std::ostringstream text;
    text << name_of_result(field) << "[b" << worst_[0] << " h" << worst_[1] << " r" << worst_[2] << " c"
         << worst_[3] << "] got " << values_[0] << " want " << values_[1];
    text.precision(2);
    text << " bound " << values_[2] << ", " << count_ << '/' << tensor.elements() << " bad";
    if (nans_ != 0) text << " (" << nans_ << " NaN)";
    text << " in";
    for (size_t axis = 0; axis < low_.size(); ++axis) {
      text << ' ' << std::string_view("bhrc")[axis] << low_[axis];
      if (high_[axis] != low_[axis]) text << '-' << high_[axis];
    }
    return text.str();
  }

 private:
  int64_t count_ = 0, nans_ = 0;
  Extents low_{}, high_{}, worst_{};
  double error_ = 0;
  std::array<double, 3> values_{};
};

bool identical(double a, double b) { return a == b || (std::isnan(a) && std::isnan(b)); }

// Calls visit(row, column, value, index into `expected.values`).
template <class Visit>
void for_each_value(const std::vector<RowIndex>& rows, const Tensor& result, Visit visit) {
  std::vector<float> values(result.columns());
  size_t index = 0;
  for (const RowIndex& at : rows) {
    result.read(at, values);
    for (int64_t j = 0; j < result.columns(); ++j) visit(at, j, values[j], index++);
  }
}

void find_unwritten(const Tensor& result, Mistakes& mistakes) {
  std::vector<float> values(result.columns());
  result.for_each_row([&](RowIndex at) {
    result.read(at, values);
    for (int64_t j = 0; j < result.columns(); ++j) {
      if (std::isnan(values[j])) mistakes.add(at, j, values[j], 0, infinity);
    }
  });
}

// Rounding to nearest averages out. Truncation loses between half a roundoff and a whole one on average.
std::string check_mean_error(const Expected& expected, const Tensor& result) {
  double error = 0;
  double size = 0;
  for_each_value(expected.rows, result, [&](RowIndex, int64_t, float got, size_t index) {
    error += got - expected.values[index];
    size += std::abs(expected.values[index]);
  });
  const double roundoffs = error / (size * precision_of(result.dtype).roundoff);
  if (std::abs(roundoffs) <= 0.125) return {};
  return sentence("out's mean signed error is ", roundoffs, " roundoffs: a conversion truncates");
}

}  // namespace

Comparison compare(const Case& spec, Field field, const Expected& expected, const Tensor& result) {
  Mistakes mistakes;
  double error_ratio = 0;
  for_each_value(expected.rows, result, [&](RowIndex at, int64_t column, float got, size_t index) {
    const double wanted = expected.values[index];
    const double bound = std::isfinite(wanted) ? expected.bound.at(wanted) : 0;
    const double error = std::abs(got - wanted);
    if (error > error_ratio * bound) error_ratio = error / bound;
    if (!(error <= bound) && !identical(got, wanted)) mistakes.add(at, column, got, wanted, bound);
  });
  const float blank = is_score(field) ? -infinity : 0;
  for_each_value(expected.blank_rows, result, [&](RowIndex at, int64_t column, float got, size_t) {
    if (got != blank) mistakes.add(at, column, got, blank, 0);
  });
  if (spec.sampled) find_unwritten(result, mistakes);
  Comparison comparison{mistakes.describe(field, result), error_ratio};
  if (comparison.complaint.empty() && spec.unbiased && field == Field::out) {
    comparison.complaint = check_mean_error(expected, result);
  }
  return comparison;
}

std::string compare_bits(Field field, const Tensor& first, const Tensor& second) {
  if (std::memcmp(first.buffer.data(), second.buffer.data(), first.bytes) == 0) return {};
  Mistakes mistakes;
  std::vector<float> before(first.columns());
  std::vector<float> after(first.columns());
  first.for_each_row([&](RowIndex at) {
    first.read(at, before);
    second.read(at, after);
    for (int64_t j = 0; j < first.columns(); ++j) {
      if (bits_as<uint32_t>(before[j]) != bits_as<uint32_t>(after[j]))
        mistakes.add(at, j, after[j], before[j], 0);
    }
  });
  const std::string complaint = mistakes.describe(field, first);
  return complaint.empty() ? sentence("bytes outside ", name_of_result(field), " differ") : complaint;
}

double Spread::add(const Expected& expected, const Tensor& result) {
  lowest_.resize(expected.values.size(), infinity);
  highest_.resize(expected.values.size(), -infinity);
  double error_ratio = 0;
  for_each_value(expected.rows, result, [&](RowIndex, int64_t, float got, size_t index) {
    lowest_[index] = std::min(lowest_[index], got);
    highest_[index] = std::max(highest_[index], got);
    const double range = highest_[index] - lowest_[index];
    const double limit = 2 * expected.bound.at(expected.values[index]);
    if (range > error_ratio * limit) error_ratio = range / limit;
  });
  return error_ratio;
}

}  // namespace regard::conformance
