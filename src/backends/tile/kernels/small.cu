#include "arch/entry.hpp"
#include "backends/tile/bias_gradient.hpp"
#include "backends/tile/dq_sums.hpp"
#include "backends/tile/route_kernel.hpp"

namespace regard::tile {

REGARD_KERNEL(route_sequences, Route<arch::Target>);
REGARD_KERNEL(write_dq, WriteDq<arch::Target>);
REGARD_KERNEL(join_bias_sums, JoinBiasSums<arch::Target>);

}  // namespace regard::tile
