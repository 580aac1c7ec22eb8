// Compiled once for each REGARD_ELEMENT and REGARD_SHARE.
#include <utility>

#include "backends/hopper/instances.hpp"
#include "backends/hopper/kernel.cuh"

namespace regard::hopper {
namespace {

template <class Element, int Row>
Instance instance() {
  static_assert(sizeof(Shared<tilings[Row]>) <= 227 * 1024, "this tiling needs too much shared memory");

  return {attend<Element, Row>, sizeof(Shared<tilings[Row]>)};
}

template <class Element, int Share, int... Nth>
Instance nth_instance(int nth, std::integer_sequence<int, Nth...> /*all*/) {
  static const Instance all[] = {instance<Element, Nth * shares + Share>()...};
  return all[nth];
}

}  // namespace

template <class Element, int Share>
Instance instance_in_share(int row) {
  return nth_instance<Element, Share>(
      row / shares, std::make_integer_sequence<int, ceil_div(tiling_count - Share, shares)>());
}

template Instance instance_in_share<REGARD_ELEMENT, REGARD_SHARE>(int row);

}  // namespace regard::hopper
