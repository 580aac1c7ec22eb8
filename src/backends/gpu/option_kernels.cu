// The small kernels that only some options need.
#include "arch/entry.hpp"
#include "backends/gpu/copy_kernel.hpp"
#include "backends/gpu/list_kernels.hpp"
#include "backends/gpu/node_kernel.hpp"
#include "backends/gpu/term_kernel.hpp"

namespace regard::gpu {

REGARD_KERNEL(widen_queries, WidenQueries<arch::Target>);
REGARD_KERNEL(copy_lists, CopyLists<arch::Target>);
REGARD_KERNEL(transpose_lists, TransposeLists<arch::Target>);
REGARD_KERNEL(store_nodes, StoreNodes<arch::Target>);
REGARD_KERNEL(write_scattered, WriteScattered<arch::Target>);

}  // namespace regard::gpu
