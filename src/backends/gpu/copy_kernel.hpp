// Copies a tensor of any strides to aligned rows. A lane makes one chunk.
#pragma once

#include "backends/gpu/elements.hpp"
#include "backends/gpu/small_kernel.hpp"
#include "semantics/problem.hpp"

namespace regard::gpu {

struct CopyParams {
  View from, to;
  Shape chunks;
  int32_t columns = 0;
  bool transposed = false;  // then neighbouring lanes take neighbouring rows, which lie closer in `from`
};

template <class Arch>
struct CopyRows : SmallKernel {
  using Params = CopyParams;

  REGARD_DEVICE static void run(const Params& params, int64_t block) {
    const int64_t chunk = block * waves * Arch::wave_size + Arch::thread();
    if (chunk >= count_of(params.chunks)) return;
    const auto in_lane_order = [&](Shape shape) {
      return params.transposed ? Shape{shape.batch, shape.heads, shape.columns, shape.rows} : shape;
    };
    const Shape at = in_lane_order(coordinates_in(in_lane_order(params.chunks), chunk));
    if (params.from.dtype == DType::float32) {
      copy<uint32_t>(params, at);
    } else if (params.from.dtype == DType::e4m3) {
      copy<uint8_t>(params, at);
    } else {
      copy<uint16_t>(params, at);
    }
  }

 private:
  template <class T>
  REGARD_DEVICE static void copy(const Params& params, const Shape& at) {
    const int32_t column = at.columns * Elements<T>::count;
    const auto first = [&](const View& view) {
      return view.at<T>(view.offset(at.batch, at.heads, at.rows, column));
    };
    const auto elements =
        load_elements<Arch, T>(first(params.from), params.from.column_stride, params.columns - column, false);
    store_elements<Arch>(first(params.to), 1, Elements<T>::count, true, elements);
  }
};

struct WideningParams {
  CopyParams q;
  View q_descale, k_descale;
  View folded;  // their product
  Shape descales;
};

// Copies an e4m3 q to bfloat16. The grid's first lanes also multiply q's descales into k's.
template <class Arch>
struct WidenQueries : SmallKernel {
  using Params = WideningParams;

  REGARD_DEVICE static void run(const Params& params, int64_t block) {
    const int64_t task = block * waves * Arch::wave_size + Arch::thread();
    if (task < count_of(params.q.chunks)) widen(params.q, coordinates_in(params.q.chunks, task));
    if (task >= count_of(params.descales)) return;
    const Shape at = coordinates_in(params.descales, task);
    Arch::store(
        params.folded.at<float>(params.folded.offset(at.batch, at.heads)),
        descale_of(params.q_descale, at.batch, at.heads) * descale_of(params.k_descale, at.batch, at.heads));
  }

 private:
  REGARD_DEVICE static void widen(const CopyParams& q, const Shape& at) {
    constexpr int count = Elements<BFloat16>::count;
    const int32_t column = at.columns * count;
    const auto* first = q.from.at<uint8_t>(q.from.offset(at.batch, at.heads, at.rows, column));
    const int present = lesser(q.columns - column, count);
    uint64_t bytes = 0;
    if (present == count && q.from.column_stride == 1 && reinterpret_cast<uintptr_t>(first) % count == 0) {
      bytes = Arch::load(reinterpret_cast<const uint64_t*>(first));
    } else {
      for (int n = 0; n < present; ++n)
        bytes |= uint64_t{Arch::load(first + n * q.from.column_stride)} << 8 * n;
    }
    BFloat16* to = q.to.at<BFloat16>(q.to.offset(at.batch, at.heads, at.rows, column));
    Arch::store(reinterpret_cast<arch::Chunk*>(to), widen_chunk<Arch, BFloat16>(bytes));
  }
};

}  // namespace regard::gpu
