// Turns dot products into scores, with -inf for the keys that a row does not see.
#pragma once

#include "backends/decode/schedule.hpp"
#include "backends/gpu/elements.hpp"
#include "backends/gpu/math.hpp"
#include "semantics/drafts.hpp"
#include "semantics/scores.hpp"

namespace regard::decode {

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

// `T` is the cache's type.
template <class Arch, class T, int Keys>
class Scorer {
 public:
  using Layout = typename Arch::Layout;
  using Step = Scores<Arch, Keys>;

  // For the fragment of rows from `first_row` on.
  REGARD_DEVICE Scorer(const Params& params, const WorkItem& item, int32_t kv_head, int32_t first_row)
      : params_(params),
        problem_(params.problem),
        item_(item),
        kv_head_(kv_head),
        first_row_(first_row),
        seen_by_all_(item.keys) {
    if (problem_.band.bounded()) {
      seen_by_all_ = item.keys & item.sequence.keys_seen(problem_.band).of_all(item.queries);
    }
    seen_by_all_ = seen_by_all_ & DraftTree(problem_, item.batch, item.sequence).cache();
  }

  // `keys` starts at the first column, and columns past its end are hidden.
  REGARD_DEVICE void score(Step& step, Interval keys) const {
    scale_and_cap<gpu::Math<Arch>>(problem_, Terms{*this, step, {}});
    if (!depends_on_place(keys)) return;

    const Place place = place_of(keys);
    add_bias_and_alibi<gpu::Math<Arch>>(Terms{*this, step, place});
    if (problem_.mask.given()) apply_mask(step, place);
    if (!is_at_edge(keys)) return;
    apply_band(step, place);
    if (problem_.draft_mask.given()) apply_drafts(step, place);
  }

  // Whether `score` would do nothing to these keys but apply the scale.
  REGARD_DEVICE bool only_scales(Interval keys) const {
    return !has_term(problem_, Term::cap) && !depends_on_place(keys);
  }

 private:
  REGARD_DEVICE bool is_at_edge(Interval keys) const {
    return keys.begin < seen_by_all_.begin || seen_by_all_.end - keys.begin < Keys;
  }

  REGARD_DEVICE bool depends_on_place(Interval keys) const {
    return is_at_edge(keys) || problem_.bias.given() || problem_.slopes.given() || problem_.mask.given();
  }

  // Where this lane's scores lie, with queries counted within the sequence. A row beyond the last is treated
  // as the last.
  struct Place {
    Interval keys;
    int32_t batch = 0;
    Row rows[Layout::rows];
  };

  // The shuffles change no value. They stop the compiler from hoisting this out of the main loop, where it
  // would hold registers.
  REGARD_DEVICE Place place_of(Interval keys) const {
    const auto anew = [](int32_t value) { return static_cast<int32_t>(Arch::shuffle(value, 0)); };
    Place place{keys, anew(item_.batch)};
    const int32_t first_row = anew(first_row_) + Layout::first_row(Arch::lane());
    const int32_t last_row = item_.queries.size() * problem_.group - 1;
    REGARD_UNROLL
    for (int r = 0; r < Layout::rows; ++r) {
      place.rows[r] = params_.parts.row_of(kv_head_, lesser(first_row + Layout::row_step(r), last_row));
      place.rows[r].query += item_.queries.begin;
    }
    return place;
  }

  // An element of a bias or a mask. Columns beyond the last key read the last key's element, so the load
  // needs no branch.
  template <class Element>
  REGARD_DEVICE static Element element_of(const View& view, const Place& place, int r, int column) {
    const int64_t first = view.offset(place.batch, place.rows[r].head, place.rows[r].query, place.keys.begin);
    return Arch::load(view.at<Element>(first) + lesser(column, place.keys.size() - 1) * view.column_stride);
  }

  // The column of a row's diagonal.
  REGARD_DEVICE int64_t diagonal_of(const Place& place, int r) const {
    return int64_t{place.rows[r].query} + item_.sequence.shift - place.keys.begin;
  }

  // Adapts a step to the `Tile` interface of semantics/scores.hpp.
  struct Terms {
    static constexpr bool defers_factors = false;
    const Scorer& scorer;
    Step& step;
    Place place;

    REGARD_DEVICE bool has(Term term) const { return has_term(scorer.problem_, term); }
    REGARD_DEVICE void keep_tanh(float /*tanh*/, int /*r*/, int /*column*/) const {}

    template <class Change>
    REGARD_DEVICE void each(Change change) const {
      step.each(change);
    }

    template <class Change>
    REGARD_DEVICE void each_with_bias(Change change) const {
      const View& bias = scorer.problem_.bias;
      const auto add = [&]<class Element>(Element) {
        step.each([&](float& x, int r, int column) {
          change(x, gpu::to_float<Arch>(element_of<Element>(bias, place, r, column)));
        });
      };
      if constexpr (std::is_same_v<T, Float8>) {
        gpu::with_type(bias.dtype, add);
      } else {
        bias.dtype == DType::float32 ? add(float{}) : add(T{});
      }
    }

    template <class Change>
    REGARD_DEVICE void each_with_distance(Change change) const {
      const View& slopes = scorer.problem_.slopes;
      float slope[Layout::rows];
      REGARD_UNROLL
      for (int r = 0; r < Layout::rows; ++r)
        slope[r] = gpu::load_float<Arch>(slopes, slopes.offset(place.batch, place.rows[r].head));
      step.each([&](float& x, int r, int column) {
        change(
            x, slope[r],
            __builtin_fabsf(static_cast<float>(column) - static_cast<float>(scorer.diagonal_of(place, r))));
      });
    }
  };

  REGARD_DEVICE void apply_mask(Step& step, const Place& place) const {
    step.each([&](float& x, int r, int column) {
      if (element_of<uint8_t>(problem_.mask, place, r, column) == 0) x = -infinity;
    });
  }

  REGARD_DEVICE void apply_band(Step& step, const Place& place) const {
    step.each([&](float& x, int r, int column) {
      if (!problem_.band.around(diagonal_of(place, r), {0, place.keys.size()}).contains(column))
        x = -infinity;
    });
  }

  REGARD_DEVICE void apply_drafts(Step& step, const Place& place) const {
    const DraftTree tree(problem_, place.batch, item_.sequence);
    step.each([&](float& x, int r, int column) {
      if (tree.hides(place.rows[r].query, place.keys.begin + lesser(column, place.keys.size() - 1)))
        x = -infinity;
    });
  }

  const Params& params_;
  const Problem& problem_;
  const WorkItem& item_;
  int32_t kv_head_;
  int32_t first_row_;
  Interval seen_by_all_;
};

}  // namespace regard::decode
