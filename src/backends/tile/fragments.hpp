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

// Float32 sums. A lane numbers its own rows r and columns c from 0.
template <class Arch, int Rows, int Columns>
struct Tile {
  using Layout = typename Arch::Layout;
  static constexpr int lane_rows = Rows / side * Layout::rows;
  static constexpr int lane_columns = Columns / side * Layout::columns;

  typename Arch::Sums fragment[Rows / side][Columns / side];

  // Their distances from the lane's first row and column, and their places in the tile.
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

// sums += left * right. `Mirrored` takes the terms in the order that the transposed product does, so that
// both give the same bits.
template <class Arch, class T, bool Mirrored = false>
REGARD_DEVICE void multiply_fragments(typename Arch::Sums& sums, const Planes<typename Arch::Left, T>& left,
                                      const Planes<typename Arch::Right, T>& right) {
  if constexpr (planes<T> == 1) {
    Arch::template multiply<T>(sums, left.plane[0], right.plane[0]);
  } else {
    // The six terms that float32 can feel, smallest first. Matrix units truncate, so the running sum is
    // kept out of them.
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

template <class Load, class T, int Rows, int Columns>
REGARD_DEVICE auto load_planes(Load load, Staged<T, Rows, Columns> from, int row, int column) {
  Planes<decltype(load(arch::SharedFragment{})), T> operand;
  REGARD_UNROLL
  for (int n = 0; n < planes<T>; ++n) operand.plane[n] = load(from.plane(n).fragment(row, column));
  return operand;
}

// sums += (this wave's rows of own) * transpose(other)
template <bool Mirrored, class Arch, int Rows, int Columns, class T, int BlockRows, int Depth>
REGARD_DEVICE void add_dot_products(Tile<Arch, Rows, Columns>& sums, Staged<T, BlockRows, Depth> own,
                                    Staged<T, Columns, Depth> other) {
  const auto load_left = [](arch::SharedFragment from) { return Arch::load_left(from); };
  const auto load_right = [](arch::SharedFragment from) { return Arch::load_right(from); };
  own.start += Arch::wave() * Rows * arch::SharedFragment::row_bytes;
  REGARD_UNROLL
  for (int depth = 0; depth < Depth; depth += side) {
    Planes<typename Arch::Left, T> left[Rows / side];
    REGARD_UNROLL
    for (int m = 0; m < Rows / side; ++m) left[m] = load_planes(load_left, own, m * side, depth);
    REGARD_UNROLL
    for (int n = 0; n < Columns / side; ++n) {
      const auto right = load_planes(load_right, other, n * side, depth);
      REGARD_UNROLL
      for (int m = 0; m < Rows / side; ++m) {
        multiply_fragments<Arch, T, Mirrored>(sums.fragment[m][n], left[m], right);
      }
    }
  }
}

// A tile rounded to T, ready to weigh the rows of another matrix.
template <class Arch, class T, int Rows, int Columns>
class Weights {
 public:
  REGARD_DEVICE explicit Weights(const Tile<Arch, Rows, Columns>& tile) {
    REGARD_UNROLL
    for (int n = 0; n < Columns / side; ++n) {
      REGARD_UNROLL
      for (int m = 0; m < Rows / side; ++m) left_[m][n] = rounded(tile.fragment[m][n]);
    }
  }

  // sums += weights * other
  template <int Width>
  REGARD_DEVICE void add_to(Tile<Arch, Rows, Width>& sums, Staged<T, Columns, Width> other) const {
    const auto load_right = [](arch::SharedFragment from) { return Arch::load_right_transposed(from); };
    REGARD_UNROLL
    for (int depth = 0; depth < Columns / side; ++depth) {
      REGARD_UNROLL
      for (int n = 0; n < Width / side; ++n) {
        const auto right = load_planes(load_right, other, depth * side, n * side);
        REGARD_UNROLL
        for (int m = 0; m < Rows / side; ++m) {
          multiply_fragments<Arch, T>(sums.fragment[m][n], left_[m][depth], right);
        }
      }
    }
  }

 private:
  using Left = Planes<typename Arch::Left, T>;

  REGARD_DEVICE static Left rounded(typename Arch::Sums sums) {
    if constexpr (planes<T> == 1) {
      return {{Arch::template to_left<T>(sums)}};
    } else {
      Left left;
      REGARD_UNROLL
      for (auto& plane : left.plane) {
        plane = Arch::template to_left<BFloat16>(sums);
        REGARD_UNROLL
        for (auto& row : sums.at) {
          REGARD_UNROLL
          for (int c = 0; c < Arch::Layout::columns; c += 2) peel<Arch>(row[c], row[c + 1]);
        }
      }
      return left;
    }
  }

  Left left_[Rows / side][Columns / side];
};

}  // namespace regard::tile
