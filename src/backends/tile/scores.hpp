// From a tile of dot products to the scores of the contract, with -inf for what is hidden. Each option costs
// one branch for a tile.
#pragma once

#include "backends/gpu/math.hpp"
#include "backends/tile/strip.hpp"
#include "semantics/scores.hpp"

namespace regard::tile {

template <class Arch, Config config>
class Scorer {
 public:
  using Scores = Tile<Arch, config.wave_rows(), config.columns>;

  REGARD_DEVICE Scorer(const Strip<Arch, config>& strip, Step step)
      : strip_(strip), problem_(strip.problem()), step_(step) {}

  // A plain kernel's scores are left unscaled. Under a soft cap, it calls on_cap(tanh, r, c).
  template <class OnCap>
  REGARD_DEVICE void score(Scores& scores, OnCap on_cap) const {
    if constexpr (config.general()) {
      apply_score_terms<gpu::Math<Arch>>(problem_, Terms<OnCap>{*this, scores, on_cap});
      if (step_.masked && strip_.has_scattered_segments()) hide_other_segments(scores);
      if (step_.masked && problem_.mask.given()) {
        for_each_in<uint8_t>(problem_.mask, scores,
                             [](float& x, uint8_t shown) { x = shown != 0 ? x : -infinity; });
      }
    }
    if (strip_.is_whole(step_)) return;
    hide_outside_intervals(scores);
    if constexpr (Strip<Arch, config>::takes_drafts) {
      if (problem_.draft_mask.given()) hide_other_branches(scores);
    }
  }

  REGARD_DEVICE void score(Scores& scores) const {
    score(scores, [](float, int, int) {});
  }

  // Calls change(score, element) with the elements of the bias, or of its tangent.
  template <class Change>
  REGARD_DEVICE void for_each_with(const View& bias, Scores& scores, Change change) const {
    const auto add = [&]<class T>(T) {
      for_each_in<T>(bias, scores, [&](float& x, T value) { change(x, gpu::to_float<Arch>(value)); });
    };
    config.type == DType::float32 || bias.dtype == DType::float32 ? add(float{})
                                                                  : add(ElementOf<config.type>{});
  }

  // Beyond its side's length, a row or a column stands for the last token.
  REGARD_DEVICE int32_t row_index(int r) const {
    return strip_.first_token() + lesser(block_row(r), strip_.rows() - 1);
  }
  REGARD_DEVICE int32_t column_index(int c) const {
    return first_column() + lesser(Scores::column(c), strip_.other().length - 1 - first_column());
  }

 private:
  REGARD_DEVICE static int block_row(int r) { return Arch::wave() * config.wave_rows() + Scores::row(r); }
  REGARD_DEVICE int32_t first_column() const { return step_.tile * config.columns; }

  // A tile, as semantics/scores.hpp takes it.
  template <class OnCap>
  struct Terms {
    static constexpr bool defers_factors = false;
    const Scorer& scorer;
    Scores& scores;
    OnCap keep_tanh;

    REGARD_DEVICE bool has(Term term) const { return has_term(scorer.problem_, term); }

    template <class Change>
    REGARD_DEVICE void each(Change change) const {
      scores.for_each(change);
    }

    template <class Change>
    REGARD_DEVICE void each_with_bias(Change change) const {
      scorer.for_each_with(scorer.problem_.bias, scores, change);
    }

    template <class Change>
    REGARD_DEVICE void each_with_distance(Change change) const {
      const View& slopes = scorer.problem_.slopes;
      const float slope = gpu::load_float<Arch>(
          slopes, slopes.offset(scorer.strip_.batch(), scorer.strip_.query_head(scorer.step_)));
      scorer.for_each_pair(scores, [&](float& x, bool, bool, uint32_t distance) {
        change(x, slope, static_cast<float>(distance));
      });
    }
  };

  // Calls visit(score, element) with the elements of a view over (batch, head, query, key).
  template <class T, class Visit>
  REGARD_DEVICE void for_each_in(const View& view, Scores& scores, Visit visit) const {
    const int64_t row_stride = config.owns_keys() ? view.column_stride : view.row_stride;
    const int64_t column_stride = config.owns_keys() ? view.row_stride : view.column_stride;
    const int32_t lane_column = first_column() + Scores::column(0);
    const int32_t columns = strip_.other().length - lane_column;
    const T* plane =
        view.at<T>(view.offset(strip_.batch(), strip_.query_head(step_))) + lane_column * column_stride;
    scores.for_each([&](float& x, int r, int c) {
      const T* element = plane + row_index(r) * row_stride + Scores::column_step(c) * column_stride;
      visit(x, Scores::column_step(c) < columns ? Arch::load(element) : T{});
    });
  }

  // Calls visit(score, whether its tokens share a segment, whether the column's lies ahead, their distance).
  template <class Visit>
  REGARD_DEVICE void for_each_pair(Scores& scores, Visit visit) const {
    SegmentToken rows[Scores::lane_rows];
    SegmentToken column;
    REGARD_UNROLL
    for (int r = 0; r < Scores::lane_rows; ++r) rows[r] = strip_.row_token(block_row(r));
    scores.for_each([&](float& x, int r, int c) {
      if (r == 0) column = strip_.column_token(column_index(c));
      const bool ahead = column.position > rows[r].position;
      const uint32_t forward =
          static_cast<uint32_t>(column.position) - static_cast<uint32_t>(rows[r].position);
      visit(x, column.segment == rows[r].segment, ahead, ahead ? forward : -forward);
    });
  }

  // `regard::sees`, in 32 bits.
  REGARD_DEVICE void hide_other_segments(Scores& scores) const {
    const Band band = config.owns_keys() ? problem_.band.mirrored() : problem_.band;
    const auto reach_back = static_cast<uint32_t>(lesser<int64_t>(band.left, UINT32_MAX));
    const auto reach_on = static_cast<uint32_t>(lesser<int64_t>(band.right, UINT32_MAX));
    for_each_pair(scores, [&](float& x, bool same_segment, bool ahead, uint32_t distance) {
      if (!same_segment || distance > (ahead ? reach_on : reach_back)) x = -infinity;
    });
  }

  REGARD_DEVICE void hide_other_branches(Scores& scores) const {
    const DraftTree tree = strip_.draft_tree();
    scores.for_each([&](float& x, int r, int c) {
      if (tree.hides(row_index(r), column_index(c))) x = -infinity;
    });
  }

  REGARD_DEVICE void hide_outside_intervals(Scores& scores) const {
    REGARD_UNROLL
    for (int r = 0; r < Scores::lane_rows; ++r) {
      const Interval sees = strip_.row_token(block_row(r)).sees;
      const uint32_t begin = static_cast<uint32_t>(sees.begin) - first_column() - Scores::column(0);
      const auto size = static_cast<uint32_t>(sees.size());
      REGARD_UNROLL
      for (int c = 0; c < Scores::lane_columns; ++c) {
        if (Scores::column_step(c) - begin >= size) scores(r, c) = -infinity;
      }
    }
  }

  const Strip<Arch, config>& strip_;
  const Problem& problem_;
  Step step_;
};

}  // namespace regard::tile
