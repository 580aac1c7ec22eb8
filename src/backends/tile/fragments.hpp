// A wave's matrices, in registers and in shared memory, and the two products between them.
#pragma once

#include <type_traits>

#include "backends/tile/config.hpp"

namespace regard::tile {

using arch::side;

template <DType type>
using ElementOf = std::conditional_t<type == DType::float32, float,
                                     std::conditional_t<type == DType::float16, Float16, BFloat16>>;

template <class T>
inline constexpr int planes = planes_of(std::is_same_v<T, float> ? DType::float32 : DType::bfloat16);

template <class T>
using PlaneOf = std::conditional_t<planes<T> == 1, T, BFloat16>;

// A wave's tile of float32 accumulators. A lane numbers its own rows r and columns c from 0.
template <class Arch, int Rows, int Columns>
struct Tile {
  using Layout = typename Arch::Layout;
  static constexpr int lane_rows = Rows / side * Layout::rows;
  static constexpr int lane_columns = Columns / side * Layout::columns;

  typename Arch::Sums fragment[Rows / side][Columns / side];

  // The `_step` functions give a row's or a column's distance from the lane's first. `row` and `column` give
  // its place in the tile.
  REGARD_DEVICE static constexpr int row_step(int r) {
    return r / Layout::rows * side + Layout::row_step(r % Layout::rows);
  }
  REGARD_DEVICE static constexpr int column_step(int c) {
    return c / Layout::columns * side + Layout::column_step(c % Layout::columns);
  }
  REGARD_DEVICE static int row(int r) { return Layout::first_row(Arch::lane()) + row_step(r); }
  REGARD_DEVICE static int column(int c) { return Layout::first_column(Arch::lane()) + column_step(c); }

  REGARD_DEVICE float& operator()(int r, int c) {
    return fragment[r / Layout::rows][c / Layout::columns].at[r % Layout::rows][c % Layout::columns];
  }

  // Calls visit(element, r, c).
  template <class Visit>
  REGARD_DEVICE void for_each(Visit visit) {
    REGARD_UNROLL
    for (int c = 0; c < lane_columns; ++c) {
      REGARD_UNROLL
      for (int r = 0; r < lane_rows; ++r) visit((*this)(r, c), r, c);
    }
  }
};

// Tokens in shared memory, one to a row.
template <class T, int Rows, int Columns>
struct Staged {
  using Matrix = arch::SharedMatrix<Rows, Columns>;
  arch::SharedAddress start;

  REGARD_DEVICE Matrix plane(int n) const { return {start + n * Matrix::bytes}; }
  REGARD_DEVICE Staged in_stage(int n) const { return {start + n * planes<T> * Matrix::bytes}; }
  // `row` is a multiple of 8.
  REGARD_DEVICE Staged from_row(int row) const { return {start + row * arch::SharedFragment::row_bytes}; }
};

// Rounds two numbers to a pair of bfloat16s, and leaves in them what the rounding lost.
template <class Arch>
REGARD_DEVICE uint32_t peel(float& low, float& high, float limit = infinity) {
  const auto limited = [limit](float x) {
    return limit == infinity ? x : __builtin_fminf(__builtin_fmaxf(x, -limit), limit);
  };
  const uint32_t pair = Arch::template pack<BFloat16>(limited(low), limited(high));
  low -= bits_as<float>(pair << 16);
  high -= bits_as<float>(pair & 0xFFFF0000U);
  return pair;
}

template <class Operand, class T>
struct Planes {
  Operand plane[planes<T>];
};

// sums += left * right. For float32, `Mirrored` adds the planes' products in the order that the transposed
// product would, so that a block which owns keys gets the same scores as forward, bit for bit.
template <class Arch, class T, bool Mirrored = false>
REGARD_DEVICE void multiply_fragments(typename Arch::Sums& sums, const Planes<typename Arch::Left, T>& left,
                                      const Planes<typename Arch::Right, T>& right) {
  if constexpr (planes<T> == 1) {
    Arch::template multiply<T>(sums, left.plane[0], right.plane[0]);
  } else {
    // Of the nine products of planes, the six that matter to float32, smallest first. Matrix units truncate
    // as they accumulate, so the running sum is added outside them.
    typename Arch::Sums terms{};
    REGARD_UNROLL
    for (int order = planes<T> - 1; order >= 0; --order) {
      REGARD_UNROLL
      for (int n = 0; n <= order; ++n) {
        const int mine = Mirrored ? order - n : n;
        Arch::template multiply<BFloat16>(terms, left.plane[mine], right.plane[order - mine]);
      }
    }
    REGARD_UNROLL
    for (int r = 0; r < Arch::Layout::rows; ++r) {
      REGARD_UNROLL
      for (int c = 0; c < Arch::Layout::columns; ++c) sums.at[r][c] += terms.at[r][c];
    }
  }
}

template <auto load, class T, int Rows, int Columns>
REGARD_DEVICE auto load_planes(Staged<T, Rows, Columns> from, int row, int column) {
  Planes<decltype(load(arch::SharedFragment{})), T> operand;
  REGARD_UNROLL
  for (int n = 0; n < planes<T>; ++n) operand.plane[n] = load(from.plane(n).fragment(row, column));
  return operand;
}

// sums += left * right, from functions that load the fragment at a row or column and a depth.
template <class T, int Depth, bool Mirrored, class Arch, int Rows, int Columns, class LoadLeft,
          class LoadRight>
REGARD_DEVICE void add_product(Tile<Arch, Rows, Columns>& sums, LoadLeft load_left, LoadRight load_right) {
  REGARD_UNROLL
  for (int depth = 0; depth < Depth; depth += side) {
    Planes<typename Arch::Left, T> left[Rows / side];
    REGARD_UNROLL
    for (int m = 0; m < Rows / side; ++m) left[m] = load_left(m * side, depth);
    REGARD_UNROLL
    for (int n = 0; n < Columns / side; ++n) {
      const Planes<typename Arch::Right, T> right = load_right(n * side, depth);
      REGARD_UNROLL
      for (int m = 0; m < Rows / side; ++m) {
        multiply_fragments<Arch, T, Mirrored>(sums.fragment[m][n], left[m], right);
      }
    }
  }
}

// sums += (the first rows of own) * transpose(the first rows of other)
template <bool Mirrored, class Arch, int Rows, int Columns, class T, int BlockRows, int BlockColumns,
          int Depth>
REGARD_DEVICE void add_dot_products(Tile<Arch, Rows, Columns>& sums, Staged<T, BlockRows, Depth> own,
                                    Staged<T, BlockColumns, Depth> other) {
  add_product<T, Depth, Mirrored>(
      sums, [&](int row, int depth) { return load_planes<Arch::load_left>(own, row, depth); },
      [&](int column, int depth) { return load_planes<Arch::load_right>(other, column, depth); });
}

// sums += transpose(some columns of left) * (some columns of right)
template <class Arch, int Rows, int Columns, class T, int Depth, int LeftWidth, int RightWidth>
REGARD_DEVICE void add_transposed_product(Tile<Arch, Rows, Columns>& sums, Staged<T, Depth, LeftWidth> left,
                                          int first_left, Staged<T, Depth, RightWidth> right,
                                          int first_right) {
  add_product<T, Depth, false>(
      sums,
      [&](int row, int depth) {
        return load_planes<Arch::load_left_transposed>(left, depth, first_left + row);
      },
      [&](int column, int depth) {
        return load_planes<Arch::load_right_transposed>(right, depth, first_right + column);
      });
}

// Calls visit(plane, sums) for each of T's planes. Each call gets what rounding to the earlier planes has
// left over.
template <class Arch, class T, class Visit>
REGARD_DEVICE void for_each_plane(typename Arch::Sums sums, Visit visit) {
  REGARD_UNROLL
  for (int plane = 0; plane < planes<T>; ++plane) {
    visit(plane, sums);
    if (plane + 1 == planes<T>) break;
    REGARD_UNROLL
    for (auto& row : sums.at) {
      REGARD_UNROLL
      for (int c = 0; c < Arch::Layout::columns; c += 2) peel<Arch>(row[c], row[c + 1]);
    }
  }
}

// Rounds a tile to T, into a part of `to`: by default, this wave's rows.
template <class Arch, int Rows, int Columns, class T, int BlockRows, int BlockColumns>
REGARD_DEVICE void stage(Staged<T, BlockRows, BlockColumns> to, const Tile<Arch, Rows, Columns>& tile,
                         int first_row = Arch::wave() * Rows, int first_column = 0) {
  const auto mine = to.from_row(first_row);
  REGARD_UNROLL
  for (int m = 0; m < Rows / side; ++m) {
    REGARD_UNROLL
    for (int n = 0; n < Columns / side; ++n) {
      for_each_plane<Arch, T>(tile.fragment[m][n], [&](int plane, const typename Arch::Sums& sums) {
        Arch::template store_fragment<PlaneOf<T>>(
            mine.plane(plane).fragment(m * side, first_column + n * side), sums);
      });
    }
  }
}

// A tile rounded to T and kept in registers as a left operand, such as P in P * v.
template <class Arch, class T, int Rows, int Columns>
class Weights {
 public:
  REGARD_DEVICE explicit Weights(const Tile<Arch, Rows, Columns>& tile) {
    REGARD_UNROLL
    for (int n = 0; n < Columns / side; ++n) {
      REGARD_UNROLL
      for (int m = 0; m < Rows / side; ++m) {
        for_each_plane<Arch, T>(tile.fragment[m][n], [&](int plane, const typename Arch::Sums& sums) {
          left_[m][n].plane[plane] = Arch::template to_left<PlaneOf<T>>(sums);
        });
      }
    }
  }

  // sums += weights * other
  template <int Width>
  REGARD_DEVICE void add_to(Tile<Arch, Rows, Width>& sums, Staged<T, Columns, Width> other) const {
    add_product<T, Columns, false>(
        sums, [&](int row, int depth) { return left_[row / side][depth / side]; },
        [&](int column, int depth) {
          return load_planes<Arch::load_right_transposed>(other, depth, column);
        });
  }

 private:
  Planes<typename Arch::Left, T> left_[Rows / side][Columns / side];
};

}  // namespace regard::tile
