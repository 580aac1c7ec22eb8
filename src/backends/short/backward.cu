#include "arch/entry.hpp"
#include "backends/short/backward.hpp"
#include "backends/short/join_kernel.hpp"

namespace regard::short_keys {

REGARD_KERNEL(short_backward_float16_32, Backward<arch::Target, Float16, 32>);
REGARD_KERNEL(short_backward_float16_64, Backward<arch::Target, Float16, 64>);
REGARD_KERNEL(short_backward_float16_96, Backward<arch::Target, Float16, 96>);
REGARD_KERNEL(short_backward_float16_128, Backward<arch::Target, Float16, 128>);
REGARD_KERNEL(short_backward_bfloat16_32, Backward<arch::Target, BFloat16, 32>);
REGARD_KERNEL(short_backward_bfloat16_64, Backward<arch::Target, BFloat16, 64>);
REGARD_KERNEL(short_backward_bfloat16_96, Backward<arch::Target, BFloat16, 96>);
REGARD_KERNEL(short_backward_bfloat16_128, Backward<arch::Target, BFloat16, 128>);
REGARD_KERNEL(short_join, Join<arch::Target>);

}  // namespace regard::short_keys
