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

}  // namespace regard::gpu
