#include "arch/entry.hpp"
#include "backends/decode/attend_kernel.hpp"

namespace regard::decode {

REGARD_KERNEL(decode_float16_64, Attend<arch::Target, Float16, 64>);
REGARD_KERNEL(decode_bfloat16_64, Attend<arch::Target, BFloat16, 64>);
REGARD_KERNEL(decode_float16_128, Attend<arch::Target, Float16, 128>);
REGARD_KERNEL(decode_bfloat16_128, Attend<arch::Target, BFloat16, 128>);
REGARD_KERNEL(decode_float16_256, Attend<arch::Target, Float16, 256>);
REGARD_KERNEL(decode_bfloat16_256, Attend<arch::Target, BFloat16, 256>);

}  // namespace regard::decode
