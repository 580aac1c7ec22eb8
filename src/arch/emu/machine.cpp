#include "arch/emu/machine.hpp"

#include <algorithm>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "arch/emu/fiber.hpp"
#include "arch/emu/shared_memory.hpp"
#include "base/error.hpp"

namespace regard::emu {
namespace {

// Why a lane has paused.
enum class Stop : uint8_t { barrier, wave_barrier, exchange, multiply, finished };

struct Copy {
  arch::SharedAddress to;
  arch::Chunk data;
  int group;
};

struct Lane {
  Fiber fiber;
  Stop stop = Stop::finished;
  std::vector<Copy> copies;
  int open_group = 0;
};

class Machine;
thread_local Machine* running = nullptr;

// Runs one block at a time, and in it one wave at a time. Each of the wave's lanes runs in turn until it
// pauses, and all must pause for the same reason.
class Machine {
 public:
  Machine(const Launch& launch, std::span<Lane> lanes)
      : launch_(launch),
        lanes_(lanes),
        shared_(launch.grid.shared_bytes, launch.grid.waves, launch.wave_size),
        wave_order_(launch.grid.waves),
        offered_(launch.wave_size),
        exchanged_(launch.wave_size),
        products_(launch.wave_size) {
    std::iota(wave_order_.begin(), wave_order_.end(), 0);
  }

  void run_block(int64_t block) {
    block_ = block;
    shared_.reset();
    for (Lane& lane : lanes_) {
      lane.fiber.restart(&run_lane);
      lane.copies.clear();
    }
    while (run_to_barrier()) shared_.note_barrier();
  }

  // ---- Called on a lane's fiber ----

  int thread() const { return thread_; }

  void pause(Stop stop) {
    Lane& lane = lanes_[thread_];
    lane.stop = stop;
    ++thread_;
    lane.fiber.switch_to(lane_index() == 0 ? scheduler_ : lanes_[thread_].fiber);
  }

  const uint32_t* exchange(uint32_t value) {
    offered_[lane_index()] = value;
    pause(Stop::exchange);
    return exchanged_.data();
  }

  void multiply(const LaneProduct& product, DType type, const Places& sum_places) {
    products_[lane_index()] = product;
    if (lane_index() == launch_.wave_size - 1 && others_wait_at(Stop::multiply)) {
      multiply_wave(products_, type, sum_places);
    }
    pause(Stop::multiply);
  }

  void check_global(const void* address, size_t bytes, size_t alignment, bool writing) {
    const auto* first = static_cast<const std::byte*>(address);
    if ((reinterpret_cast<uintptr_t>(first) & (alignment - 1)) != 0) {
      stop_at("a misaligned access to global memory");
    }
    for (const Region& region : launch_.regions) {
      if (region.begin <= first && first + bytes <= region.end && (region.writable || !writing)) return;
    }
    stop_at(writing ? "a stray write to global memory" : "a stray read of global memory");
  }

  void read_shared(arch::SharedAddress from, void* to, size_t bytes) {
    stop_at(shared_.read(thread_, from, to, bytes));
  }

  void write_shared(arch::SharedAddress to, const void* from, size_t bytes) {
    stop_at(shared_.write(thread_, to, from, bytes));
  }

  void copy_async(arch::SharedAddress to, const void* from) {
    Copy copy{to, {}, lanes_[thread_].open_group};
    if (from != nullptr) {
      check_global(from, arch::Chunk::bytes, arch::Chunk::bytes, false);
      __builtin_memcpy(&copy.data, from, arch::Chunk::bytes);
    }
    write_shared(to, nullptr, arch::Chunk::bytes);
    lanes_[thread_].copies.push_back(copy);
  }

  void commit_copies() { ++lanes_[thread_].open_group; }

  void wait_for_copies(int latest_groups) {
    Lane& lane = lanes_[thread_];
    auto copy = lane.copies.begin();
    for (; copy != lane.copies.end() && copy->group < lane.open_group - latest_groups; ++copy) {
      write_shared(copy->to, &copy->data, arch::Chunk::bytes);
    }
    lane.copies.erase(lane.copies.begin(), copy);
  }

 private:
  static void run_lane() {
    Machine& machine = *running;
    machine.launch_.body(machine.launch_.params, machine.block_);
    if (!machine.lanes_[machine.thread_].copies.empty()) machine.stop_at("a copy that was never waited for");
    machine.pause(Stop::finished);
  }

  int lane_index() const { return thread_ & (launch_.wave_size - 1); }

  bool others_wait_at(Stop stop) const {
    return std::ranges::all_of(lanes_.subspan(thread_ - lane_index(), lane_index()),
                               [stop](const Lane& lane) { return lane.stop == stop; });
  }

  // An exception cannot leave a fiber, so the scheduler throws it, and never resumes the lane.
  void stop_at(const char* fault) {
    if (fault == nullptr) return;
    fault_ = fault;
    lanes_[thread_].fiber.switch_to(scheduler_);
  }

  // ---- Called on the scheduler's fiber ----

  [[noreturn]] void report(const char* fault) const {
    fail(REGARD_DEVICE_ERROR, "thread ", thread_, " of block ", block_, " of the emulated kernel ",
         launch_.name, " has ", fault);
  }

  // Runs every wave to its next barrier. Returns false once the block has finished.
  bool run_to_barrier() {
    std::ranges::shuffle(wave_order_, random_);
    int finished = 0;
    for (const int wave : wave_order_) finished += run_wave(wave) == Stop::finished ? 1 : 0;
    if (finished != 0 && finished != launch_.grid.waves) report("a barrier that some waves never reach");
    return finished == 0;
  }

  Stop run_wave(int wave) {
    for (;;) {
      thread_ = wave * launch_.wave_size;
      scheduler_.switch_to(lanes_[thread_].fiber);
      if (fault_ != nullptr) report(fault_);
      const Stop stop = lanes_[--thread_].stop;
      if (!others_wait_at(stop)) report("a wave operation that some lanes never reach");
      if (stop == Stop::barrier || stop == Stop::finished) return stop;
      if (stop == Stop::wave_barrier) shared_.note_wave_barrier(wave);
      if (stop == Stop::exchange) offered_.swap(exchanged_);
    }
  }

  Launch launch_;
  std::span<Lane> lanes_;
  SharedMemory shared_;
  Fiber scheduler_;
  std::minstd_rand random_;  // NOLINT(*-msc*, bugprone-random-generator-seed): a failure must repeat
  std::vector<int> wave_order_;
  std::vector<uint32_t> offered_, exchanged_;
  std::vector<LaneProduct> products_;
  int64_t block_ = 0;
  int thread_ = 0;
  const char* fault_ = nullptr;
};

}  // namespace

void run(const Launch& launch) {
  thread_local std::vector<Lane> lanes;  // kept for their stacks
  const size_t threads = static_cast<size_t>(launch.grid.waves) * launch.wave_size;
  if (lanes.size() < threads) lanes.resize(threads);
  thread_local std::unique_ptr<Machine> machine;
  machine = std::make_unique<Machine>(launch, std::span(lanes).first(threads));
  running = machine.get();
  for (int64_t block = launch.grid.blocks; block-- > 0;) machine->run_block(block);
}

namespace lane {

int thread() { return running->thread(); }
void barrier() { running->pause(Stop::barrier); }
void wave_barrier() { running->pause(Stop::wave_barrier); }
const uint32_t* exchange(uint32_t value) { return running->exchange(value); }
void multiply(const LaneProduct& product, DType type, const Places& sum_places) {
  running->multiply(product, type, sum_places);
}

void check_global(const void* address, size_t bytes, size_t alignment, bool writing) {
  running->check_global(address, bytes, alignment, writing);
}
void read_shared(arch::SharedAddress from, void* to, size_t bytes) { running->read_shared(from, to, bytes); }
void write_shared(arch::SharedAddress to, const void* from, size_t bytes) {
  running->write_shared(to, from, bytes);
}

void copy_async(arch::SharedAddress to, const void* from) { running->copy_async(to, from); }
void commit_copies() { running->commit_copies(); }
void wait_for_copies(int latest_groups) { running->wait_for_copies(latest_groups); }

}  // namespace lane
}  // namespace regard::emu
