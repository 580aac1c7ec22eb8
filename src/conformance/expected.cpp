#include "conformance/expected.hpp"

namespace regard::conformance {
namespace {

// A result with a row for each token.
struct TokenRows {
  std::vector<RowIndex> rows;
  Evidence evidence;

  template <class CarriedAt>
  void add(RowIndex at, std::span<const double> exact, std::span<const float> baseline, CarriedAt carried) {
    rows.push_back(at);
    evidence.exact.insert(evidence.exact.end(), exact.begin(), exact.end());
    evidence.baseline.insert(evidence.baseline.end(), baseline.begin(), baseline.end());
    for (int64_t d = 0; d < std::ssize(exact); ++d)
      evidence.carried.push_back(static_cast<float>(carried(d)));
  }
};

// A result that is summed over the axes along which its operand broadcasts.
class Sums {
 public:
  explicit Sums(const Geometry& tensor) : tensor_(tensor), cells_(tensor.elements()) {}

  struct Cell {
    double exact = 0;
    float baseline = 0, shared_error = 0, squared_error = 0;

    void add(double exact_term, float baseline_term, double shared, double independent) {
      exact += exact_term;
      baseline += baseline_term;
      shared_error += static_cast<float>(shared);
      squared_error += static_cast<float>(independent * independent);
    }
  };

  std::span<Cell> row(RowIndex at) {
    return std::span(cells_).subspan(tensor_.number_of(at) * tensor_.columns(), tensor_.columns());
  }

  TokenRows finish() const {
    TokenRows result;
    tensor_.for_each_row([&](RowIndex at) { result.rows.push_back(at); });
    for (const Cell& cell : cells_) {
      result.evidence.exact.push_back(cell.exact);
      result.evidence.baseline.push_back(cell.baseline);
      result.evidence.carried.push_back(cell.shared_error + std::sqrt(cell.squared_error));
    }
    return result;
  }

 private:
  const Geometry& tensor_;
  std::vector<Cell> cells_;
};

std::vector<RowIndex> rows_not_among(const Geometry& tensor, const std::vector<RowIndex>& rows) {
  std::vector<bool> listed(tensor.rows());
  for (const RowIndex& at : rows) listed[tensor.number_of(at)] = true;
  std::vector<RowIndex> others;
  tensor.for_each_row([&](RowIndex at) {
    if (!listed[tensor.number_of(at)]) others.push_back(at);
  });
  return others;
}

class Evaluation {
 public:
  explicit Evaluation(const Inputs& inputs)
      : inputs_(inputs),
        spec_(inputs.spec()),
        tensors_(lay_out(spec_)),
        dbias_(without_if_sampled(Field::dbias)),
        dsinks_(without_if_sampled(Field::dsinks)),
        drelative_bias_(without_if_sampled(Field::drelative_bias)),
        dscore_floats_(without_if_sampled(Field::dscore_floats)) {}

  void add_head(const KeyHead& keys) {
    Unfused<double> exact(spec_, keys);
    Unfused<float> baseline(spec_, keys);
    RoundingAnalysis analysis(spec_, keys, exact);
    seen_.assign(keys.k.rows(), 0);
    for (const auto& queries : query_groups(inputs_, keys.sequence)) {
      for (int64_t member = 0; member < spec_.group; ++member) {
        const Block block(inputs_, keys.sequence, keys.kv_head * spec_.group + member, queries);
        const Steps<double> steps = exact.run(block);
        const Outcome outcome{block, steps, baseline.run(block), analysis.run(block, steps)};
        for (int64_t row = 0; row < block.rows(); ++row) add_query(outcome, row);
        if (tensors_[Field::dscore_floats].given()) add_to_dscore_floats(outcome, exact);
      }
    }
    for (int64_t j = 0; j < exact.dk().rows(); ++j) {
      if (seen_[j] == 0) continue;
      const RowIndex at = inputs_.key_row(keys.sequence, keys.kv_head, j);
      const double dv_error = analysis.dv(j);
      found_[Field::dk].add(at, exact.dk()[j], baseline.dk()[j],
                            [&](int64_t d) { return analysis.dk(j, d); });
      found_[Field::dv].add(at, exact.dv()[j], baseline.dv()[j], [&](int64_t) { return dv_error; });
    }
  }

  ByField<Expected> finish() {
    found_[Field::dbias] = dbias_.finish();
    found_[Field::dsinks] = dsinks_.finish();
    found_[Field::drelative_bias] = drelative_bias_.finish();
    found_[Field::dscore_floats] = dscore_floats_.finish();
    ByField<Expected> all;
    for (const Field field : result_fields) {
      if (!tensors_[field].given() || field == Field::stats) continue;
      auto& [rows, evidence] = found_[field];
      all[field].bound = bound_of(field, tensors_[field].dtype, evidence);
      if (!spec_.sampled) all[field].blank_rows = rows_not_among(tensors_[field], rows);
      all[field].rows = std::move(rows);
      all[field].values = std::move(evidence.exact);
    }
    return all;
  }

 private:
  // A sample of the heads cannot give a sum over them, so such a result need only be written.
  const Geometry& without_if_sampled(Field field) {
    if (spec_.sampled) tensors_[field] = {};
    return tensors_[field];
  }

  struct Outcome {
    const Block& block;
    const Steps<double>& exact;
    Steps<float> baseline;
    Carried carried;
  };

  void add_query(const Outcome& outcome, int64_t row) {
    const Block& block = outcome.block;
    const Steps<double>& exact = outcome.exact;
    const Steps<float>& baseline = outcome.baseline;
    const Carried& carried = outcome.carried;
    const RowIndex at = inputs_.query_row(block.sequence, block.head, block.queries[row]);
    bool sees_any = false;
    for (int64_t j = 0; j < block.keys(); ++j) {
      if (!block.sees(row, j)) continue;
      sees_any = true;
      seen_[j] = 1;
    }
    const auto add_one = [&](Field field, double value, float unfused, double error) {
      found_[field].add(at, {&value, 1}, {&unfused, 1}, [&](int64_t) { return error; });
    };
    add_one(Field::lse, exact.lse[row], baseline.lse[row], carried.lse[row]);
    add_one(Field::max_scores, exact.max_score[row], baseline.max_score[row], carried.max_score[row]);
    if (spec_.has_tangents()) add_one(Field::tlse, exact.tlse[row], baseline.tlse[row], carried.tlse[row]);
    if (tensors_[Field::dsinks].given()) add_to_dsinks(outcome, row);
    if (!sees_any) return;
    found_[Field::out].add(at, exact.out[row], baseline.out[row], [&](int64_t) { return carried.out[row]; });
    if (spec_.has_tangents())
      found_[Field::tout].add(at, exact.tout[row], baseline.tout[row],
                              [&](int64_t) { return carried.tout[row]; });
    if (tensors_[Field::dq].given()) {
      found_[Field::dq].add(at, exact.dq[row], baseline.dq[row],
                            [&](int64_t d) { return carried.dq[row][d]; });
    }
    if (tensors_[Field::dbias].given()) add_to_dbias(outcome, row);
    if (tensors_[Field::drelative_bias].given()) add_to_drelative_bias(outcome, row);
  }

  void add_to_dsinks(const Outcome& outcome, int64_t row) {
    const auto& [block, exact, baseline, carried] = outcome;
    dsinks_.row({0, block.head})[0].add(
        -exact.sink_weight[row] * exact.sink_delta[row],
        rounded(spec_.dtype, -baseline.sink_weight[row] * baseline.sink_delta[row]), 0,
        carried.dsink_independent[row]);
  }

  void add_to_dbias(const Outcome& outcome, int64_t row) {
    const auto& [block, exact, baseline, carried] = outcome;
    const auto cells = dbias_.row({block.sequence, block.head, block.queries[row]});
    const auto terms = [&](const auto& steps) { return (spec_.has_tangents() ? steps.tdx : steps.dx)[row]; };
    for (int64_t j = 0; j < block.keys(); ++j) {
      cells[cells.size() == 1 ? 0 : j].add(terms(exact)[j], terms(baseline)[j], carried.dx_shared[row][j],
                                           carried.dx_independent[row][j]);
    }
  }

  void add_to_drelative_bias(const Outcome& outcome, int64_t row) {
    const auto& [block, exact, baseline, carried] = outcome;
    const auto cells = drelative_bias_.row({block.sequence, block.head});
    for (int64_t j = 0; j < block.keys(); ++j) {
      cells[(j - block.queries[row] + spec_.sq - 1) % std::ssize(cells)].add(
          exact.dx[row][j], baseline.dx[row][j], carried.dx_shared[row][j], carried.dx_independent[row][j]);
    }
  }

  void add_to_dscore_floats(const Outcome& outcome, const Unfused<double>& unfused) {
    const auto& [block, exact, baseline, carried] = outcome;
    const auto cells = dscore_floats_.row({});
    for (int64_t row = 0; row < block.rows(); ++row) {
      for (int64_t j = 0; j < block.keys(); ++j) {
        if (!block.sees(row, j)) continue;
        const double cap_slope = unfused.cap_slope(exact.scores[row][j]);
        const double own_error = std::abs(exact.dx[row][j]) * cap_slope * carried.derivatives[row][j];
        for (const auto& [element, derivative] :
             block.function.at(exact.arguments[row][j], block.place(row, j)).loads) {
          const double factor = cap_slope * derivative;
          cells[element].add(factor * exact.dx[row][j], static_cast<float>(factor * baseline.dx[row][j]),
                             std::abs(factor) * carried.dx_shared[row][j],
                             std::abs(factor) * carried.dx_independent[row][j] + own_error);
        }
      }
    }
  }

  const Inputs& inputs_;
  const Case& spec_;
  ByField<Geometry> tensors_;
  ByField<TokenRows> found_;
  Sums dbias_, dsinks_, drelative_bias_, dscore_floats_;
  std::vector<uint8_t> seen_;  // for each key of the current head
};

}  // namespace

ByField<Expected> expect(const Inputs& inputs) {
  const Case& spec = inputs.spec();
  if (spec.flaw != Flaw::none) return {};
  Evaluation evaluation(inputs);
  for (int64_t sequence = 0; sequence < spec.batch; ++sequence) {
    for (int64_t kv_head = 0; kv_head < spec.kv_heads(); ++kv_head) {
      if (inputs.checks_head(sequence, kv_head)) evaluation.add_head(KeyHead(inputs, sequence, kv_head));
    }
  }
  return evaluation.finish();
}

}  // namespace regard::conformance
