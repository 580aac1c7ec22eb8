// The functions of <math.h> in float32, which kernels built without ROCm's libraries do not have.
#pragma once

#include "base/portable.hpp"

namespace regard::hip {

struct Elementary {
  using Real = float;

  REGARD_DEVICE static float quotient(float a, float b) { return a / b; }
  REGARD_DEVICE static float exp(float a) { return __builtin_expf(a); }
  REGARD_DEVICE static float log(float a) { return __builtin_logf(a); }
  REGARD_DEVICE static float sqrt(float a) { return __builtin_sqrtf(a); }
  REGARD_DEVICE static float floor(float a) { return __builtin_floorf(a); }
  REGARD_DEVICE static float sin(float a) { return sine_of_turns(a * turns_per_radian); }
  REGARD_DEVICE static float cos(float a) { return sine_of_turns(a * turns_per_radian + 0.25); }

  // Each round subtracts a multiple of b that has few enough bits to be exact in a double.
  REGARD_DEVICE static float fmod(float a, float b) {
    const double unit = __builtin_fabsf(b);
    double rest = __builtin_fabsf(a);
    if (!(rest < infinity && unit > 0)) return __builtin_nanf("");
    while (rest >= unit) {
      double multiple = unit;
      while (rest > multiple * 0x1p24) multiple *= 0x1p24;
      rest -= __builtin_floor(rest / multiple) * multiple;
    }
    return __builtin_copysignf(static_cast<float>(rest), a);
  }

  REGARD_DEVICE static float pow(float a, float b) {
    if (b == 0 || a == 1 || (a == -1 && __builtin_isinf(b))) return 1;
    if (a < 0 && !__builtin_isinf(a) && floor(b) != b) return __builtin_nanf("");
    const float size = __builtin_exp2f(b * __builtin_log2f(__builtin_fabsf(a)));
    return floor(b) == b && floor(b / 2) != b / 2 ? __builtin_copysignf(size, a) : size;
  }

  // Uses the series for exp(a^2) * erf(a), whose terms do not cancel. From |a| = 4 on, erf rounds to 1 or -1.
  REGARD_DEVICE static float erf(float a) {
    if (__builtin_fabsf(a) >= 4) return __builtin_copysignf(1, a);
    const float square = a * a;
    double term = a;
    double sum = term;
    for (int n = 1; __builtin_fabs(term) > 0x1p-28 * __builtin_fabs(sum); ++n)
      sum += term *= square / (n + 0.5);
    return static_cast<float>(1.1283791670955126 * sum * exp(-square));
  }

 private:
  static constexpr double turns_per_radian = 0.15915494309189535;

  REGARD_DEVICE static float sine_of_turns(double turns) {
    const double angle = (turns - __builtin_rint(turns)) / turns_per_radian;
    double sum = 1;
    for (int n = 22; n > 0; n -= 2) sum = 1 - sum * angle * angle / (n * (n + 1));
    return static_cast<float>(angle * sum);
  }
};

}  // namespace regard::hip
