// The kernels that make `BlockLists` from the caller's block-sparse mask. Neither needs an atomic.
#pragma once

#include "backends/gpu/list_search.hpp"
#include "backends/gpu/mask_square.hpp"
#include "backends/gpu/small_kernel.hpp"

namespace regard::gpu {

struct ListParams {
  // One side's `BlockLists`, to be written.
  struct Lists {
    Interval* rows = nullptr;
    ListedBlock* entries = nullptr;
    PackedBlockMask* masks = nullptr;
  };

  static constexpr int quarters = 4;  // of a mask

  BlockSparsity given;
  Shape shape;  // (batch, head, query block, entry), with 1 where the lists do not vary
  int32_t key_blocks = 0;
  Lists by_query, by_key;

  REGARD_INLINE int64_t planes() const { return int64_t{shape.batch} * shape.heads; }
};

// A wave copies one row of the caller's lists, up to the first entry that is out of range or out of order.
// The grid's last waves each pack a quarter of a mask into bits.
template <class Arch>
struct CopyLists : SmallKernel {
  using Params = ListParams;

  REGARD_DEVICE static void run(const Params& params, int64_t block) {
    const int64_t task = block * waves + Arch::wave();
    const int64_t quarter = task - params.planes() * params.shape.rows;
    if (quarter < 0) {
      copy_row(params, task);
    } else if (quarter / Params::quarters < params.given.mask_count) {
      pack_quarter(params, static_cast<int32_t>(quarter / Params::quarters), quarter % 2, quarter / 2 % 2);
    }
  }

 private:
  REGARD_DEVICE static void copy_row(const Params& params, int64_t row) {
    const BlockSparsity& given = params.given;
    const Shape at = coordinates_in({params.shape.batch, params.shape.heads, params.shape.rows}, row);
    const int32_t width = at.rows < given.rows ? params.shape.columns : 0;
    const auto entry = [&](const View& view, int32_t n) {
      if (!view.given() || n < 0 || n >= width) return int64_t{-1};
      const int64_t offset = view.offset(at.batch, at.heads, at.rows, n);
      return view.dtype == DType::int32 ? int64_t{Arch::load(view.at<int32_t>(offset))}
                                        : Arch::load(view.at<int64_t>(offset));
    };
    const auto begin = static_cast<int32_t>(row * params.shape.columns);
    for (int32_t first = 0;; first += Arch::wave_size) {
      const int32_t n = first + Arch::lane();
      const int64_t other = entry(given.indices, n);
      const int64_t before = entry(given.indices, n - 1);
      const int64_t mask = entry(given.mask_indices, n);
      const bool follows = other >= 0 && other > before && other < params.key_blocks;
      if (follows) {
        const bool has_mask = mask >= 0 && mask < given.mask_count;
        Arch::store(params.by_query.entries + begin + n,
                    ListedBlock{static_cast<int32_t>(other), has_mask ? static_cast<int32_t>(mask) : -1});
      }
      if (const auto ends = Arch::ballot(!follows); ends != 0) {
        if (Arch::lane() == Arch::lowest(ends)) Arch::store(params.by_query.rows + row, {begin, begin + n});
        return;
      }
    }
  }

  REGARD_DEVICE static void pack_quarter(const Params& params, int32_t mask, int query_half, int key_half) {
    const MaskSquare<Arch> square(params.given.masks, sparse_block_tokens, sparse_block_tokens,
                                  {0, mask, query_half * block_tokens, key_half * block_tokens});
    const auto store = [&](PackedBlockMask* masks, Role role, int own_half, int other_half) {
      if (masks == nullptr) return;
      if (Arch::lane() == 0) Arch::store(&masks[mask].quarters[own_half][other_half], square.summary());
      square.for_each_word(role, [&](int other, int own, uint32_t word) {
        Arch::store(
            &masks[mask].words[(other_half * block_tokens + other) / 32][own_half * block_tokens + own],
            word);
      });
    };
    store(params.by_query.masks, Role::query, query_half, key_half);
    store(params.by_key.masks, Role::key, key_half, query_half);
  }
};

// Makes the lists by key. A wave writes one key block's row, and each lane searches one query block's row for
// that key block. The row starts after all the entries that name earlier key blocks, which the same searches
// count.
template <class Arch>
struct TransposeLists : SmallKernel {
  using Params = ListParams;

  REGARD_DEVICE static void run(const Params& params, int64_t block) {
    const int64_t task = block * waves + Arch::wave();
    if (task >= params.planes() * params.key_blocks) return;
    const int64_t first_row = task / params.key_blocks * params.shape.rows;
    const auto key_block = static_cast<int32_t>(task % params.key_blocks);
    const ListedBlock* entries = params.by_query.entries;
    const auto row_of = [&](int32_t query_block) {
      return query_block < params.shape.rows ? Arch::load(params.by_query.rows + first_row + query_block)
                                             : Interval{};
    };

    int32_t earlier = 0;
    for (int32_t query_block = Arch::lane(); query_block < params.shape.rows;
         query_block += Arch::wave_size) {
      const Interval row = row_of(query_block);
      earlier += first_entry_from<Arch>(entries, row, key_block) - row.begin;
    }
    const int32_t begin =
        static_cast<int32_t>(first_row * params.shape.columns) + arch::reduce<Arch>(earlier, arch::Sum{});

    int32_t end = begin;
    for (int32_t first = 0; first < params.shape.rows; first += Arch::wave_size) {
      const Interval row = row_of(first + Arch::lane());
      const int32_t n = first_entry_from<Arch>(entries, row, key_block);
      const ListedBlock found = n < row.end ? Arch::load(entries + n) : ListedBlock{-1, -1};
      const uint64_t seeing = Arch::ballot(found.other == key_block);
      if (found.other == key_block) {
        const int rank = __builtin_popcountll(seeing & ((uint64_t{1} << Arch::lane()) - 1));
        Arch::store(params.by_key.entries + end + rank, {first + Arch::lane(), found.mask});
      }
      end += __builtin_popcountll(seeing);
    }
    if (Arch::lane() == 0) Arch::store(params.by_key.rows + task, {begin, end});
  }
};

}  // namespace regard::gpu
