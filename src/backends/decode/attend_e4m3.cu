#include "arch/entry.hpp"
#include "backends/decode/attend_kernel.hpp"

namespace regard::decode {

REGARD_KERNEL(decode_e4m3_64, Attend<arch::Target, Float8, 64>);
REGARD_KERNEL(decode_e4m3_128, Attend<arch::Target, Float8, 128>);
REGARD_KERNEL(decode_e4m3_256, Attend<arch::Target, Float8, 256>);

}  // namespace regard::decode
