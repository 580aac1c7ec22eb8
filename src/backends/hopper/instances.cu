// Instantiates the kernels. It is compiled once for each REGARD_ELEMENT and REGARD_OBJECT.
#include <utility>

#include "arch/cuda/sm90/launch.hpp"
#include "backends/hopper/instances.hpp"
#include "backends/hopper/kernel.cuh"

namespace regard::hopper {
namespace {

template <class Element, int Row>
void instance(arch::Launcher& launcher, const arch::Grid& grid, const Params& params) {
  static_assert(sizeof(Shared<tilings[Row]>) <= most_shared_bytes,
                "this tiling needs too much shared memory");
  launch<attend<Element, Row>>(launcher, grid, params);
}

template <class Element, int Object, int... Nth>
Instance nth_instance(int nth, std::integer_sequence<int, Nth...> /*all*/) {
  static constexpr Instance all[] = {
      {instance<Element, Nth * objects + Object>, sizeof(Shared<tilings[Nth * objects + Object]>)}...};
  return all[nth];
}

}  // namespace

template <class Element, int Object>
Instance instance_in_object(int row) {
  return nth_instance<Element, Object>(
      row / objects, std::make_integer_sequence<int, ceil_div(tiling_count - Object, objects)>());
}

template Instance instance_in_object<REGARD_ELEMENT, REGARD_OBJECT>(int row);

}  // namespace regard::hopper
