// AMD's GPUs have too little shared memory for these.
#include "arch/entry.hpp"
#include "backends/decode/attend_kernel.hpp"

namespace regard::decode {

REGARD_KERNEL(decode_float16_576, Attend<arch::Target, Float16, 576>);
REGARD_KERNEL(decode_bfloat16_576, Attend<arch::Target, BFloat16, 576>);
REGARD_KERNEL(decode_e4m3_576, Attend<arch::Target, Float8, 576>);

}  // namespace regard::decode
