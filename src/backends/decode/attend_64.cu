#include "arch/entry.hpp"
#include "backends/decode/attend_kernel.hpp"

namespace regard::decode {

REGARD_KERNEL(decode_float16_64, Attend<arch::Target, Float16, 64>);
REGARD_KERNEL(decode_bfloat16_64, Attend<arch::Target, BFloat16, 64>);

}  // namespace regard::decode
