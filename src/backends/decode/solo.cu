#include "arch/entry.hpp"
#include "backends/decode/attend_kernel.hpp"

namespace regard::decode {

REGARD_KERNEL(decode_float16_64_solo, Attend<arch::Target, Float16, 64, true>);
REGARD_KERNEL(decode_float16_128_solo, Attend<arch::Target, Float16, 128, true>);
REGARD_KERNEL(decode_bfloat16_64_solo, Attend<arch::Target, BFloat16, 64, true>);
REGARD_KERNEL(decode_bfloat16_128_solo, Attend<arch::Target, BFloat16, 128, true>);
REGARD_KERNEL(decode_e4m3_64_solo, Attend<arch::Target, Float8, 64, true>);
REGARD_KERNEL(decode_e4m3_128_solo, Attend<arch::Target, Float8, 128, true>);

}  // namespace regard::decode
