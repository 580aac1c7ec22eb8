// Turns a tile of dot products into the scores of docs/semantics.md, with -inf for what is hidden. Each
// option costs one branch for a tile.
#pragma once

#include "backends/gpu/math.hpp"
#include "backends/tile/function.hpp"
#include "backends/tile/strip.hpp"
#include "semantics/scores.hpp"

namespace regard::tile {

template <class Arch, Config config>
class Scorer {
 public:
  using Scores = Tile<Arch, config.wave_rows(), config.wave_columns()>;

  REGARD_DEVICE Scorer(const Strip<Arch, config>& strip, Step step)
      : strip_(strip), problem_(strip.problem()), step_(step) {}

  // A plain kernel's scores are left unscaled. Under a soft cap, it calls on_cap(tanh, r, c).
  template <class OnCap>
  REGARD_DEVICE void score(Scores& scores, OnCap on_cap) const {
    if constexpr (config.has_function())
      Function{strip_.params(), places(), scores}.template run<config.family>();
    if constexpr (config.has_options()) {
      apply_score_terms<gpu::Math<Arch>>(problem_, Terms<OnCap>{*this, scores, on_cap});
      if (step_.masked && strip_.has_scattered_segments()) hide_other_segments(scores);
      if (step_.masked && problem_.mask.given()) {
        for_each_in<uint8_t>(problem_.mask, scores,
                             [](float& x, uint8_t shown) { x = shown != 0 ? x : -infinity; });
      }
    }
    if constexpr (config.general()) {
      if (step_.masked) hide_by_block_mask(scores);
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

  // Turns the gradients of the score function's values into those of the scaled dot products. With
  // `adds_to_floats` it also adds to dscore_floats.
  REGARD_DEVICE void back_through_function(Scores& products, Scores& gradients, bool adds_to_floats) const {
    Function{strip_.params(), places(), products, &gradients, adds_to_floats, spread()}
        .template run<config.family>();
  }

  // Adds the scores' gradients to drelative_bias.
  REGARD_DEVICE void add_to_relative_bias(Scores& gradients, const gpu::TermGradients& terms) const {
    static_assert(config.wave_rows() == side && !config.owns_keys());
    const int64_t corner =
        problem_.relative_place(strip_.first_token(), first_column()) - Arch::wave() * side;
    gpu::add_relative_gradients<Arch, Role::query, config.columns>(
        terms, strip_.batch(), strip_.query_head(step_), corner, spread(),
        [&](int r, int c) { return gradients(r, c); });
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

  // The index in its sequence of the lane's row r or column c. Beyond the length, it is the last token's.
  REGARD_DEVICE int32_t row_index(int r) const {
    return strip_.first_token() + lesser(block_row(r), strip_.rows() - 1);
  }
  REGARD_DEVICE int32_t column_index(int c) const {
    return first_column() + lesser(Scores::column(c), strip_.other().length - 1 - first_column());
  }

 private:
  using Function = FunctionPass<Arch, Scores>;

  REGARD_DEVICE static int block_row(int r) { return config.first_row(Arch::wave()) + Scores::row(r); }
  REGARD_DEVICE int32_t first_column() const {
    return step_.tile * config.columns + config.first_column(Arch::wave());
  }
  REGARD_DEVICE int32_t spread() const {
    return strip_.first_token() / config.rows ^ strip_.query_head(step_);
  }

  REGARD_DEVICE TilePlaces places() const {
    return {strip_.batch(),
            strip_.query_head(step_),
            config.owns_keys(),
            {strip_.first_token() + config.first_row(Arch::wave()), strip_.own().length},
            {first_column(), strip_.other().length}};
  }

  REGARD_DEVICE void hide_by_block_mask(Scores& scores) const {
    const gpu::PackedBlockMask* mask = strip_.block_mask(step_);
    if (mask == nullptr) return;
    const int first = first_column() % sparse_block_tokens;
    REGARD_UNROLL
    for (int r = 0; r < Scores::lane_rows; ++r) {
      const int own = strip_.first_token() % sparse_block_tokens + block_row(r);
      REGARD_UNROLL
      for (int c = 0; c < Scores::lane_columns; ++c) {
        const uint32_t word = Arch::load(&mask->words[first / 32 + Scores::column_step(c) / 32][own]);
        if ((word >> (first % 32 + Scores::column(0)) & 1U << Scores::column_step(c) % 32) == 0)
          scores(r, c) = -infinity;
      }
    }
  }

  // Adapts the scores to the `Tile` interface of semantics/scores.hpp.
  template <class OnCap>
  struct Terms {
    static constexpr bool defers_factors = false;
    const Scorer& scorer;
    Scores& scores;
    OnCap keep_tanh;

    REGARD_DEVICE bool has(Term term) const {
      if (term == Term::bias) return scorer.strip_.params().bias_count > 0;
      return term == Term::scale ? !config.has_function() : has_term(scorer.problem_, term);
    }

    template <class Change>
    REGARD_DEVICE void each(Change change) const {
      scores.for_each(change);
    }

    template <class Change>
    REGARD_DEVICE void each_with_bias(Change change) const {
      const Params& params = scorer.strip_.params();
      REGARD_NO_UNROLL
      for (int n = 0; n < params.bias_count; ++n) {
        scorer.for_each_with(params.biases[n], scores, [&](float& x, float bias) {
          if (config.has_function() && bias == -infinity) x = 0;  // it hides even a value of NaN
          change(x, bias);
        });
      }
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

  // Applies `regard::sees` in 32-bit arithmetic.
  REGARD_DEVICE void hide_other_segments(Scores& scores) const {
    const Band band = config.owns_keys() ? problem_.band.mirrored() : problem_.band;
    const auto reach_back = static_cast<uint32_t>(lesser<int64_t>(band.left, UINT32_MAX));
    const auto reach_on = static_cast<uint32_t>(lesser<int64_t>(band.right, UINT32_MAX));
    for_each_pair(scores, [&](float& x, bool same_segment, bool ahead, uint32_t distance) {
      if (!same_segment || distance > (ahead ? reach_on : reach_back)) x = -infinity;
    });
  }

  // Applies `draft_mask`.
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
