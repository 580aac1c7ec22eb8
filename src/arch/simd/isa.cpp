#include "arch/simd/isa.hpp"

namespace regard::simd {

const char* name_of(Isa isa) {
  constexpr const char* names[] = {"baseline", "neon", "avx2", "avx512", "avx512_bf16"};
  return names[static_cast<int>(isa)];
}

bool processor_has(Isa isa) {
#ifdef __x86_64__
  // Every processor with AVX2 has F16C too, which not all compilers can ask about.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
  if (isa == Isa::avx2) return avx2;
  if (isa == Isa::avx512) return avx512;
  if (isa == Isa::avx512_bf16) return avx512 && __builtin_cpu_supports("avx512bf16");
#elif defined(__aarch64__)
  if (isa == Isa::neon) return true;
#endif
  return isa == Isa::baseline;
}

}  // namespace regard::simd
