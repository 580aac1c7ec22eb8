#include "arch/entry.hpp"
#include "backends/tile/bias_gradient.hpp"
#include "backends/tile/dq_sums.hpp"

namespace regard::tile {

REGARD_KERNEL(write_dq, WriteDq<arch::Target>);
REGARD_KERNEL(join_bias_sums, JoinBiasSums<arch::Target>);

}  // namespace regard::tile
