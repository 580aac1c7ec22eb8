#include "arch/entry.hpp"
#include "backends/decode/attend_kernel.hpp"

namespace regard::decode {

REGARD_KERNEL(decode_float16_256, Attend<arch::Target, Float16, 256>);
REGARD_KERNEL(decode_bfloat16_256, Attend<arch::Target, BFloat16, 256>);

}  // namespace regard::decode
