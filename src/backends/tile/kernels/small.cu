#include "arch/entry.hpp"
#include "backends/tile/bias_gradient.hpp"
#include "backends/tile/dq_sums.hpp"
#include "backends/tile/mask_summary.hpp"

namespace regard::tile {

REGARD_KERNEL(summarise_mask, SummariseMask<arch::Target>);
REGARD_KERNEL(write_dq, WriteDq<arch::Target>);
REGARD_KERNEL(join_bias_sums, JoinBiasSums<arch::Target>);

}  // namespace regard::tile
