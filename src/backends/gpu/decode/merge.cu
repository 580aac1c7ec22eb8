#include "arch/entry.hpp"
#include "backends/gpu/decode/merge_kernel.hpp"

namespace regard::gpu::decode {

REGARD_KERNEL(decode_merge_float16, Merge<arch::Target, Float16>);
REGARD_KERNEL(decode_merge_bfloat16, Merge<arch::Target, BFloat16>);

}  // namespace regard::gpu::decode
