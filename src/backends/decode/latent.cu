#include "arch/entry.hpp"
#include "backends/decode/latent/kernel.cuh"

namespace regard::decode {

REGARD_KERNEL(decode_float16_latent, AttendLatent<Float16>);
REGARD_KERNEL(decode_bfloat16_latent, AttendLatent<BFloat16>);

}  // namespace regard::decode
