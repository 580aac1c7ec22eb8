// What a block keeps in shared memory for each pair of a query tile and a key tile. The *table* is the bias,
// with -inf where the mask hides a key; beside it is the sum of the bias's gradient. Both are stored in the
// order in which lanes hold scores. A lane touches only its own elements, so neither needs a barrier.
#pragma once

#include "backends/gpu/elements.hpp"
#include "backends/gpu/math.hpp"
#include "backends/short/walk.hpp"

namespace regard::short_keys {

// An array of fragments in shared memory, rounded to E, in which each lane's elements form whole chunks.
template <class Arch, class E>
class LaneFragments {
 public:
  using Sums = typename Arch::Sums;

  REGARD_DEVICE explicit LaneFragments(arch::SharedAddress start) : start_(start) {}

  REGARD_DEVICE Sums load(int fragment) const {
    Sums sums;
    REGARD_UNROLL
    for (int chunk = 0; chunk < chunks; ++chunk) {
      const auto bits = Arch::template load_shared<arch::Chunk>(at(fragment, chunk));
      REGARD_UNROLL
      for (int n = 0; n < Elements::count; ++n) element(sums, chunk, n) = widen(bits, n);
    }
    return sums;
  }

  REGARD_DEVICE void store(int fragment, Sums sums) const {
    REGARD_UNROLL
    for (int chunk = 0; chunk < chunks; ++chunk) {
      Elements elements;
      REGARD_UNROLL
      for (int n = 0; n < Elements::count; ++n)
        elements.at[n] = gpu::from_float<Arch, E>(element(sums, chunk, n));
      Arch::store_shared(at(fragment, chunk), bits_as<arch::Chunk>(elements));
    }
  }

 private:
  using Elements = gpu::Elements<E>;
  static constexpr int columns = Arch::Layout::columns;
  static constexpr int chunks = Arch::Layout::rows * columns / Elements::count;

  REGARD_DEVICE arch::SharedAddress at(int fragment, int chunk) const {
    return start_ + ((fragment * chunks + chunk) * Arch::wave_size + Arch::lane()) * arch::Chunk::bytes;
  }

  // A mask widens a word's upper bfloat16 in one instruction, where the general conversion takes two.
  REGARD_DEVICE static float widen(const arch::Chunk& bits, int n) {
    if (std::is_same_v<E, BFloat16> && n % 2 == 1) return bits_as<float>(bits.word[n / 2] & 0xFFFF0000U);
    return gpu::to_float<Arch>(bits_as<Elements>(bits).at[n]);
  }

  REGARD_DEVICE static float& element(Sums& sums, int chunk, int n) {
    const int index = chunk * Elements::count + n;
    return sums.at[index / columns][index % columns];
  }

  arch::SharedAddress start_;
};

// The number of a pair's fragment in a block's tables.
REGARD_DEVICE int fragment_of(const Schedule& schedule, const Walk& walk, int32_t query_tile, int key_tile) {
  return (query_tile - walk.tiles().begin) * schedule.key_tiles + key_tile;
}

// With `Transposed`, the scores' rows are keys.
template <class Arch, class T, bool Transposed>
class Table {
 public:
  REGARD_DEVICE Table(const Params& params, const Walk& walk) : params_(params), walk_(walk) {}

  REGARD_DEVICE void fill(int32_t batch, int32_t query_tile, int key_tile) const {
    const Problem& problem = params_.problem;
    const Corner corner{batch, walk_.head_of(query_tile), walk_.first_query_of(query_tile), key_tile * side};
    with_fragments([&]<class E>(LaneFragments<Arch, E> fragments) {
      Fragment terms{};
      for_each_in<E>(problem.bias, corner, terms, [](float& x, E bias) { x = gpu::to_float<Arch>(bias); });
      for_each_in<uint8_t>(problem.mask, corner, terms,
                           [](float& x, uint8_t shown) { x = shown != 0 ? x : -infinity; });
      fragments.store(fragment_of(params_.schedule, walk_, query_tile, key_tile), terms.fragment[0][0]);
    });
  }

  // Turns dot products into scores. Unless `Transposed`, they may span several tiles of keys.
  template <int Columns>
  REGARD_DEVICE void score(Tile<Arch, side, Columns>& scores, int32_t query_tile, int key_tile) const {
    const Terms<Columns> terms{*this, scores, fragment_of(params_.schedule, walk_, query_tile, key_tile)};
    const ScoreUnits units{.capped = params_.scales_first ? 1 : params_.problem.scale};
    scale_and_cap<gpu::Math<Arch>>(params_.problem, terms, units);
    add_bias_and_alibi<gpu::Math<Arch>>(terms, units);
  }

 private:
  using Fragment = Tile<Arch, side, side>;

  struct Corner {
    int32_t batch, head, query, key;
  };

  // Adapts the scores to the `Tile` interface of semantics/scores.hpp.
  template <int Columns>
  struct Terms {
    static constexpr bool defers_factors = true;
    const Table& table;
    Tile<Arch, side, Columns>& scores;
    int first_fragment;

    REGARD_DEVICE bool has(Term term) const {
      return term == Term::bias || (term == Term::scale && table.params_.scales_first);
    }

    template <class Change>
    REGARD_DEVICE void each(Change change) const {
      scores.for_each(change);
    }

    template <class Change>
    REGARD_DEVICE void each_with_bias(Change change) const {
      table.with_fragments([&](auto fragments) {
        Tile<Arch, side, Columns> bias;
        REGARD_UNROLL
        for (int n = 0; n < Columns / side; ++n) bias.fragment[0][n] = fragments.load(first_fragment + n);
        scores.for_each([&](float& x, int r, int c) { change(x, bias(r, c)); });
      });
    }

    template <class Change>
    REGARD_DEVICE void each_with_distance(Change /*change*/) const {}
  };

  template <class Action>
  REGARD_DEVICE void with_fragments(Action action) const {
    const arch::SharedAddress start = params_.schedule.shared.table;
    table_is_float32(params_.problem) ? action(LaneFragments<Arch, float>(start))
                                      : action(LaneFragments<Arch, T>(start));
  }

  // Calls visit(term, element) with the elements of a view over (batch, head, query, key), if it is given.
  template <class E, class Visit>
  REGARD_DEVICE void for_each_in(const View& view, const Corner& corner, Fragment& terms, Visit visit) const {
    if (!view.given()) return;
    const auto query_of = [](int row, int column) { return Transposed ? column : row; };
    const auto key_of = [](int row, int column) { return Transposed ? row : column; };
    const int32_t lane_query = corner.query + query_of(terms.row(0), terms.column(0));
    const int32_t lane_key = corner.key + key_of(terms.row(0), terms.column(0));
    const E* first = view.at<E>(view.offset(corner.batch, corner.head, lane_query, lane_key));
    terms.for_each([&](float& x, int r, int c) {
      const int query = query_of(terms.row_step(r), terms.column_step(c));
      const int key = key_of(terms.row_step(r), terms.column_step(c));
      const bool inside = lane_query + query < params_.problem.queries.capacity &&
                          lane_key + key < params_.problem.keys.capacity;
      visit(x, inside ? Arch::load(first + view.offset(0, 0, query, key)) : E{});
    });
  }

  const Params& params_;
  const Walk& walk_;
};

// Sums dbias over a block's sequences. Each wave has the sums for its own tile of keys, with the keys as
// rows.
template <class Arch>
class BiasGradient {
 public:
  using Fragment = Tile<Arch, side, side>;

  REGARD_DEVICE BiasGradient(const Params& params, const Walk& walk)
      : params_(params), walk_(walk), sums_(params.schedule.shared.dbias) {}

  REGARD_DEVICE bool wanted() const { return params_.dbias.given(); }

  REGARD_DEVICE void clear() const {
    REGARD_NO_UNROLL
    for (int32_t tile = walk_.tiles().begin; tile < walk_.tiles().end; ++tile)
      sums_.store(fragment(tile), {});
  }

  REGARD_DEVICE void add(int32_t tile, Fragment& ds) const {
    Fragment sums{sums_.load(fragment(tile))};
    sums.for_each([&](float& sum, int r, int c) { sum += ds(r, c); });
    sums_.store(fragment(tile), sums.fragment[0][0]);
  }

  REGARD_DEVICE void write() const {
    const Parts& parts = params_.dbias;
    REGARD_NO_UNROLL
    for (int32_t tile = walk_.tiles().begin; tile < walk_.tiles().end; ++tile) {
      Fragment sums{sums_.load(fragment(tile))};
      float* first =
          parts.at(walk_.batch_part(), 0, walk_.head_of(tile), walk_.first_query_of(tile) + sums.column(0)) +
          walk_.wave() * side + sums.row(0);
      sums.for_each([&](float sum, int r, int c) {
        Arch::store(first + sums.column_step(c) * parts.first.row_stride + sums.row_step(r), sum);
      });
    }
  }

 private:
  REGARD_DEVICE int fragment(int32_t tile) const {
    return fragment_of(params_.schedule, walk_, tile, walk_.wave());
  }

  const Params& params_;
  const Walk& walk_;
  LaneFragments<Arch, float> sums_;
};

}  // namespace regard::short_keys
