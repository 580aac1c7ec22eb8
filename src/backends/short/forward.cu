#include "arch/entry.hpp"
#include "backends/short/forward.hpp"

namespace regard::short_keys {

REGARD_KERNEL(short_forward_float16_32, Forward<arch::Target, Float16, 32>);
REGARD_KERNEL(short_forward_float16_64, Forward<arch::Target, Float16, 64>);
REGARD_KERNEL(short_forward_float16_96, Forward<arch::Target, Float16, 96>);
REGARD_KERNEL(short_forward_float16_128, Forward<arch::Target, Float16, 128>);
REGARD_KERNEL(short_forward_bfloat16_32, Forward<arch::Target, BFloat16, 32>);
REGARD_KERNEL(short_forward_bfloat16_64, Forward<arch::Target, BFloat16, 64>);
REGARD_KERNEL(short_forward_bfloat16_96, Forward<arch::Target, BFloat16, 96>);
REGARD_KERNEL(short_forward_bfloat16_128, Forward<arch::Target, BFloat16, 128>);

}  // namespace regard::short_keys
