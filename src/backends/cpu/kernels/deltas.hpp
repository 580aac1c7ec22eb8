// What backward needs to know of each query's whole row.
#pragma once

#include "backends/cpu/kernels/score_tangents.hpp"

namespace regard::cpu::REGARD_ISA {

// Each row's dot(dout, view). It runs in the order of dP's, so that where one key has all the weight, dx is
// exactly 0.
inline void dot_with_dout(const Call& call, const Entry& entry, const Panel& panel, const View& view,
                          float (&dots)[max_panel_rows]) {
  const int dim_v = call.problem.dim_v;
  Scratch scratch;
  const auto transposed = [&](const View& source) {
    Rows rows(scratch, source, dim_v);
    rows.list_queries(entry, panel);
    const Matrix<Word> packed = take_transposed(scratch, max_panel_rows, dim_v);
    pack_transposed(rows, packed);
    return packed;
  };
  const Matrix<Word> dout = transposed(call.gradients.dout);
  const Matrix<Word> other = transposed(view);
  for (int row = 0; row < panel.rows(); row += lanes) {
    Floats dot{};
    for (int word = 0; word < words_for(dim_v); ++word) {
      dot = multiply_add(load<Words>(dout[word] + row), load<Words>(other[word] + row), dot);
    }
    store(dots + row, dot);
  }
}

// One query's terms. `tdelta` and `tlse` are for the second pass. All are 0 for a query that has no weights.
struct Deltas {
  float delta = 0;
  float tdelta = 0;
  float tlse = 0;
};

// Calls `visit(row, head, i, deltas)` for each row of the panel.
template <class Visit>
void for_each_deltas(const Call& call, const Entry& entry, const Panel& panel, Visit visit) {
  float dots[max_panel_rows];
  float tdots[max_panel_rows] = {};
  dot_with_dout(call, entry, panel, call.outputs.out, dots);
  if (call.operation == Operation::second) dot_with_dout(call, entry, panel, call.tangents.tout, tdots);
  panel.for_each_row([&](int row, int32_t head, int32_t i) {
    const auto of_query = [&](const View& view) {
      return view.given() ? view.load(entry.query_offset(view, head, i)) : 0;
    };
    const Deltas deltas{dots[row] - of_query(call.gradients.dlse), tdots[row], of_query(call.tangents.tlse)};
    visit(row, head, i, entry.stats(call.outputs.stats, head, i).sum == 0 ? Deltas{} : deltas);
  });
}

inline void compute_deltas(const Call& call, const Entry& entry, const Panel& panel, float* deltas) {
  for_each_deltas(call, entry, panel, [&](int, int32_t head, int32_t i, const Deltas& row) {
    deltas[entry.row_number(call.problem.heads, head, i)] =
        call.operation == Operation::second
            ? second_sink_delta(tsink_of(call.tangents, head), row.tlse, row.delta, row.tdelta)
            : row.delta;
  });
}

}  // namespace regard::cpu::REGARD_ISA
