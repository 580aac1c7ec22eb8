#include "arch/entry.hpp"
#include "backends/gpu/padding_kernel.hpp"
#include "backends/gpu/query_terms_kernel.hpp"
#include "backends/gpu/segment_kernels.hpp"
#include "backends/gpu/sink_kernels.hpp"

namespace regard::gpu {

REGARD_KERNEL(write_padding, WritePadding<arch::Target>);
REGARD_KERNEL(find_runs, FindRuns<arch::Target>);
REGARD_KERNEL(resolve_tokens, ResolveTokens<arch::Target>);
REGARD_KERNEL(query_terms, PrepareQueryTerms<arch::Target>);
REGARD_KERNEL(sum_sink_parts, SumSinkParts<arch::Target>);
REGARD_KERNEL(join_sink_parts, JoinSinkParts<arch::Target>);

}  // namespace regard::gpu
