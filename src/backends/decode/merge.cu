#include "arch/entry.hpp"
#include "backends/decode/merge_kernel.hpp"

namespace regard::decode {

REGARD_KERNEL(decode_merge_float16, Merge<arch::Target, Float16>);
REGARD_KERNEL(decode_merge_bfloat16, Merge<arch::Target, BFloat16>);

}  // namespace regard::decode
