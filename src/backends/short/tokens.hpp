// One tile of one tensor in shared memory: how a wave fetches it, multiplies by it, and writes a result
// through it.
#pragma once

#include "backends/short/params.hpp"
#include "backends/tile/fragments.hpp"

namespace regard::short_keys {

using tile::Tile;

// Where a tile's tokens lie in a tensor.
struct Rows {
  int32_t batch = 0;
  int32_t head = 0;
  int32_t first = 0;
  int32_t count = 0;  // how many lie within the sequence's length; it may be negative

  REGARD_DEVICE bool empty() const { return count <= 0; }
  REGARD_DEVICE Interval indices() const { return {first, first + count}; }
};

template <class Arch, class T, int Dim>
class Tokens {
 public:
  using Left = typename Arch::Left;
  using Sums = typename Arch::Sums;
  using Result = Tile<Arch, side, Dim>;

  // A tile in shared memory holds several tensors side by side. This is the one at index `place`.
  REGARD_DEVICE Tokens(arch::SharedAddress tile, int place) : matrix_{tile}, first_column_(place * Dim) {}

  // Starts the copy. Rows beyond `rows.count` and columns beyond `columns` become zeros.
  REGARD_DEVICE void fetch(const View& view, const Rows& rows, int32_t columns) const {
    for_each_chunk(view, rows, columns, [](arch::SharedAddress to, const T* from, bool present) {
      Arch::copy_async(to, from, present);
    });
  }

  // Rounds a result, and stores it in whole chunks. The tile must be this wave's alone.
  REGARD_DEVICE void write(const Result& result, const View& view, const Rows& rows, int32_t columns) const {
    Arch::wave_barrier();
    REGARD_UNROLL
    for (int n = 0; n < fragments; ++n) Arch::template store_fragment<T>(fragment(n), result.fragment[0][n]);
    Arch::wave_barrier();
    for_each_chunk(view, rows, columns, [](arch::SharedAddress from, T* to, bool present) {
      const auto chunk = Arch::template load_shared<arch::Chunk>(from);
      if (present) Arch::store(reinterpret_cast<arch::Chunk*>(to), chunk);
    });
  }

  // A single lane zeroes the whole row.
  REGARD_DEVICE void clear_row(int row) const {
    REGARD_NO_UNROLL
    for (int column = 0; column < Dim; column += chunk_columns)
      Arch::store_shared(matrix_.at(row, first_column_ + column), arch::Chunk{});
  }

  // The tile in registers.
  struct Held {
    Left left[Dim / side];
  };

  REGARD_DEVICE Held hold() const {
    Held held;
    REGARD_UNROLL
    for (int n = 0; n < fragments; ++n) held.left[n] = Arch::load_left(fragment(n));
    return held;
  }

  // other * transpose(tokens)
  REGARD_DEVICE Sums dot_products_with(const Held& other) const {
    Sums sums{};
    REGARD_UNROLL
    for (int n = 0; n < fragments; ++n)
      Arch::template multiply<T>(sums, other.left[n], Arch::load_right(fragment(n)));
    return sums;
  }

  // result += weights * tokens
  REGARD_DEVICE void add_weighted(Result& result, const Left& weights) const {
    REGARD_UNROLL
    for (int n = 0; n < fragments; ++n)
      Arch::template multiply<T>(result.fragment[0][n], weights, Arch::load_right_transposed(fragment(n)));
  }

 private:
  static constexpr int fragments = Dim / side;
  static constexpr int chunk_columns = arch::Chunk::bytes / sizeof(T);
  static constexpr int lanes_per_row = Dim % arch::panel_columns == 0 ? 8 : 4;

  REGARD_DEVICE arch::SharedFragment fragment(int n) const {
    return matrix_.fragment(0, first_column_ + n * side);
  }

  // Calls visit(its place here, its place in the tensor, whether the tensor has it) for this lane's chunks.
  template <class Visit>
  REGARD_DEVICE void for_each_chunk(const View& view, const Rows& rows, int32_t columns, Visit visit) const {
    static_assert(Arch::wave_size == 32);
    constexpr uint32_t eight_rows = 8 * arch::SharedFragment::row_bytes;
    // Eight lanes that span two rows take them four apart, which puts their chunks in different banks.
    const int lane_row = Arch::lane() / 8 + Arch::lane() % 8 / lanes_per_row * 4;
    const int lane_column = Arch::lane() % lanes_per_row * chunk_columns;
    T* first = view.at<T>(view.offset(rows.batch, rows.head, rows.first + lane_row) + lane_column);
    REGARD_UNROLL
    for (int row = 0; row < side; row += Arch::wave_size / lanes_per_row) {
      REGARD_UNROLL
      for (int column = 0; column < Dim; column += lanes_per_row * chunk_columns) {
        visit(fragment(column / side).at(lane_row + row % 8, lane_column) + row / 8 * eight_rows,
              first + row * view.row_stride + column,
              lane_row + row < rows.count && lane_column + column < columns);
      }
    }
  }

  arch::SharedMatrix<side, Dim> matrix_;
  int first_column_;
};

}  // namespace regard::short_keys
