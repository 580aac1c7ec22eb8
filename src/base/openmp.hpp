// OpenMP's parallel regions, made to respect a CPU quota and to work in the child of a fork.
#pragma once

#include <omp.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

#include "base/cpu_quota.hpp"
#include "base/environment.hpp"

namespace regard::openmp {

// The threads to use, where 0 asks for the default. OpenMP's default counts processors and ignores a cgroup's
// quota, so it is capped here unless the user has set OMP_NUM_THREADS.
inline int team_size(int requested) {
  if (requested > 0) return requested;
  const bool chosen_by_user = !environment_text("OMP_NUM_THREADS").empty();
  return chosen_by_user ? omp_get_max_threads() : std::min(omp_get_max_threads(), cpu_quota());
}

// Runs jobs on a thread of its own, for one caller. It lasts as long as the process.
class WorkerThread {
 public:
  WorkerThread() { std::thread(&WorkerThread::serve, this).detach(); }

  void run(const std::function<void()>& job) {
    std::unique_lock lock(mutex_);
    job_ = &job;
    changed_.notify_one();
    changed_.wait(lock, [this] { return job_ == nullptr; });
  }

 private:
  [[noreturn]] void serve() {
    std::unique_lock lock(mutex_);
    for (;;) {
      changed_.wait(lock, [this] { return job_ != nullptr; });
      (*job_)();
      job_ = nullptr;
      changed_.notify_one();
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  const std::function<void()>* job_ = nullptr;
};

// Whether this process came from a fork with no exec: Linux's PF_FORKNOEXEC.
inline bool kernel_says_forked() {
  std::string line;
  std::getline(std::ifstream("/proc/self/stat"), line, '\0');
  std::istringstream after_name(line.substr(line.rfind(')') + 1));
  std::string skipped;
  unsigned flags = 0;
  for (int field = 0; field < 6; ++field) after_name >> skipped;
  after_name >> flags;
  return (flags & 0x40) != 0;
}

inline WorkerThread* main_threads_worker = nullptr;

// Whether this process is the child of a fork. Linux tells of a fork from before this library was loaded, and
// the handler notes later ones.
inline bool forked = [] {
  pthread_atfork(nullptr, nullptr, [] {
    forked = true;
    main_threads_worker = nullptr;
  });
  return kernel_says_forked();
}();

// Runs `body`, which must not throw, on each thread of a team.
inline void parallel(int threads, const std::function<void()>& body) {
  const auto region = [&] {
#pragma omp parallel num_threads(threads)
    body();
  };
  // GCC's OpenMP keeps a pool for each thread that starts teams, whichever library made it do so. The main
  // thread of a forked child inherits a pool whose threads are gone, and would wait for them for ever. So a
  // new thread starts its teams for it.
  if (!forked || syscall(SYS_gettid) != getpid()) return region();
  if (main_threads_worker == nullptr) main_threads_worker = new WorkerThread;
  main_threads_worker->run(region);
}

}  // namespace regard::openmp
