// A block's resources on sm_90: its shared memory, and how its warpgroups divide the registers.
#pragma once

namespace regard::hopper {

inline constexpr int most_shared_bytes = 227 * 1024;

// Registers for each thread, as set by setmaxnreg. All warpgroups start with equal shares of the 65,536. The
// producer then gives up most of its share, and the consumers divide that, in multiples of 8.
struct Registers {
  int producer, consumer;

  constexpr Registers(int consumer_groups, bool consumers_need_all)
      : producer(consumer_groups > 2  ? 32
                 : consumers_need_all ? 24
                                      : 40) {
    const int at_launch = 65536 / (128 * (consumer_groups + 1)) / 8 * 8;
    consumer = (at_launch * (consumer_groups + 1) - producer) / consumer_groups / 8 * 8;
  }
};

}  // namespace regard::hopper
