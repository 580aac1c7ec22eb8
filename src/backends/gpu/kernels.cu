#include "arch/entry.hpp"
#include "backends/gpu/copy_kernel.hpp"
#include "backends/gpu/delta_kernel.hpp"
#include "backends/gpu/finish_kernel.hpp"
#include "backends/gpu/merge_kernel.hpp"
#include "backends/gpu/offsets_kernel.hpp"
#include "backends/gpu/segment_kernels.hpp"
#include "backends/gpu/sink_kernels.hpp"
#include "backends/gpu/summary_kernels.hpp"

namespace regard::gpu {

REGARD_KERNEL(clear_chunks, Clear<arch::Target>);
REGARD_KERNEL(copy_rows, CopyRows<arch::Target>);
REGARD_KERNEL(order_offsets, OrderOffsets<arch::Target>);
REGARD_KERNEL(find_runs, FindRuns<arch::Target>);
REGARD_KERNEL(resolve_tokens, ResolveTokens<arch::Target>);
REGARD_KERNEL(pack_mask, PackMask<arch::Target>);
REGARD_KERNEL(bound_segments, BoundSegments<arch::Target>);
REGARD_KERNEL(deltas_float32, ComputeDeltas<arch::Target, float>);
REGARD_KERNEL(deltas_float16, ComputeDeltas<arch::Target, Float16>);
REGARD_KERNEL(deltas_bfloat16, ComputeDeltas<arch::Target, BFloat16>);
REGARD_KERNEL(sum_sink_parts, SumSinkParts<arch::Target>);
REGARD_KERNEL(join_sink_parts, JoinSinkParts<arch::Target>);
REGARD_KERNEL(merge_parts, MergeParts<arch::Target>);
REGARD_KERNEL(finish_results, FinishResults<arch::Target>);

}  // namespace regard::gpu
