// Turns dot products into scores, with -inf for the keys that a row does not see.
#pragma once

#include "backends/gpu/decode/schedule.hpp"
#include "backends/gpu/elements.hpp"
#include "backends/gpu/tanh.hpp"

namespace regard::gpu::decode {

// A lane's part of the scores of a fragment of rows.
template <class Arch, int Keys>
struct Scores {
  using Layout = typename Arch::Layout;
  static constexpr int fragments = Keys / arch::side;
  typename Arch::Sums fragment[fragments] = {};

  // Calls action(score, r, column), where r numbers the lane's own rows.
  template <class Action>
  REGARD_DEVICE void each(Action action) {
    REGARD_UNROLL
    for (int r = 0; r < Layout::rows; ++r) {
      REGARD_UNROLL
      for (int n = 0; n < fragments * Layout::columns; ++n) {
        const int c = n % Layout::columns;
        const int step = n / Layout::columns * arch::side + Layout::column_step(c);
        action(fragment[n / Layout::columns].at[r][c], r, Layout::first_column(Arch::lane()) + step);
      }
    }
  }
};

template <class Arch, class T, int Keys>
class Scorer {
 public:
  using Layout = typename Arch::Layout;
  using Step = Scores<Arch, Keys>;

  // For the fragment of rows from `first_row` on. Rows past the last stand in for the last.
  REGARD_DEVICE Scorer(const Params& params, const Piece& piece, int32_t kv_head, int32_t first_row)
      : problem_(params.problem), batch_(piece.batch), shift_(piece.sequence.shift) {
    const int32_t last_row = piece.queries.size() * problem_.group - 1;
    seen_by_all_ = piece.keys;
    if (problem_.band.bounded()) {
      seen_by_all_ = piece.keys & piece.sequence.keys_seen(problem_.band).of_all(piece.queries);
    }
    REGARD_UNROLL
    for (int r = 0; r < Layout::rows; ++r) {
      const int32_t row = first_row + Layout::first_row(Arch::lane()) + Layout::row_step(r);
      rows_[r] = params.row_of(kv_head, lesser(row, last_row));
      rows_[r].query += piece.queries.begin;
    }
  }

  // `keys` starts at the first column, and columns past its end are hidden.
  REGARD_DEVICE void score(Step& step, Interval keys) const {
    step.each([&](float& x, int, int) { x = Arch::product(x, problem_.scale); });
    if (problem_.softcap != 0) {
      const float per_cap = 1 / problem_.softcap;
      step.each([&](float& x, int, int) { x = Arch::product(problem_.softcap, tanh_of<Arch>(x * per_cap)); });
    }
    if (problem_.bias.dtype == DType::float32) {
      add_bias<float>(step, keys);
    } else if (problem_.bias.given()) {
      add_bias<T>(step, keys);
    }
    if (problem_.slopes.given()) add_alibi(step, keys);
    if (problem_.mask.given()) apply_mask(step, keys);
    if (keys.begin < seen_by_all_.begin || seen_by_all_.end - keys.begin < Keys) apply_band(step, keys);
  }

 private:
  // Columns past the last key read the last key's element, so that no load waits for a branch.
  template <class Element>
  REGARD_DEVICE Element element_of(const View& view, int r, int column, Interval keys) const {
    const int32_t key = keys.begin + lesser(column, keys.end - keys.begin - 1);
    return Arch::load(view.at<Element>(view.offset(batch_, rows_[r].head, rows_[r].query, key)));
  }

  // From a row's diagonal to the first column.
  REGARD_DEVICE int64_t distance_to(Interval keys, int r) const {
    return int64_t{keys.begin} - rows_[r].query - shift_;
  }

  template <class Element>
  REGARD_DEVICE void add_bias(Step& step, Interval keys) const {
    step.each([&](float& x, int r, int column) {
      const float bias = to_float<Arch>(element_of<Element>(problem_.bias, r, column, keys));
      x = bias == -infinity ? bias : x + bias;
    });
  }

  REGARD_DEVICE void add_alibi(Step& step, Interval keys) const {
    float slope[Layout::rows];
    REGARD_UNROLL
    for (int r = 0; r < Layout::rows; ++r) {
      slope[r] = load_float<Arch>(problem_.slopes, problem_.slopes.offset(batch_, rows_[r].head));
    }
    step.each([&](float& x, int r, int column) {
      const float distance = static_cast<float>(distance_to(keys, r)) + static_cast<float>(column);
      x -= Arch::product(slope[r], __builtin_fabsf(distance));
    });
  }

  REGARD_DEVICE void apply_mask(Step& step, Interval keys) const {
    step.each([&](float& x, int r, int column) {
      if (element_of<uint8_t>(problem_.mask, r, column, keys) == 0) x = -infinity;
    });
  }

  REGARD_DEVICE void apply_band(Step& step, Interval keys) const {
    step.each([&](float& x, int r, int column) {
      if (!problem_.band.around(-distance_to(keys, r), {0, keys.size()}).contains(column)) x = -infinity;
    });
  }

  const Problem& problem_;
  int32_t batch_;
  int32_t shift_;
  Interval seen_by_all_;
  Row rows_[Layout::rows];
};

}  // namespace regard::gpu::decode
