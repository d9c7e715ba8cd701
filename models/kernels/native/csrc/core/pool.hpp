// The threads that share a kernel's tasks, and their scratch memory.
#pragma once

#include <atomic>
#include <cfenv>
#include <chrono>
#include <thread>
#include <vector>

#include "core/vec.hpp"

namespace LEVEL {

// Gives this thread the default rounding, and subnormal numbers, while it lives. A library that the host has
// loaded may have set the thread to flush them to zero, which would change bits.
class DefaultArithmetic {
 public:
  DefaultArithmetic() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultArithmetic() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
};

// Each thread starts on its own run of consecutive tasks, so that it can prefetch the next one, and
// then takes tasks from the far end of the others' runs. A job ends when its tasks are done: a
// worker that sleeps through it holds nobody up.
class Pool {
 public:
  explicit Pool(int threads) : shares_(threads) {
    for (int self = 1; self < threads; ++self) workers_.emplace_back([this, self] { serve(self); });
  }

  ~Pool() {
    stopping_ = true;
    announce();
    for (auto& worker : workers_) worker.join();
  }

  int threads() const { return static_cast<int>(shares_.size()); }

  // Calls task(0) ... task(count - 1), the calling thread among the workers. Calls may not overlap.
  template <class Task>
  void run(int count, const Task& task) {
    if (count == 1 || threads() == 1) {
      for (int index = 0; index < count; ++index) task(index);
      return;
    }
    task_ = &task;
    call_ = [](const void* erased, int index) { (*static_cast<const Task*>(erased))(index); };
    unfinished_.store(count, std::memory_order_relaxed);
    for (int thread = 0; thread < threads(); ++thread) {
      const auto edge = [&](int64_t i) { return static_cast<int32_t>(count * i / threads()); };
      shares_[thread].tasks.store({edge(thread), edge(thread + 1)}, std::memory_order_release);
    }
    announce();
    work(0);
    for (int spins = 1; unfinished_.load(std::memory_order_acquire) > 0; ++spins) pause(spins);
  }

  // Calls task(item, begin, end) for the `parts` parts of each item. Every thread starts with an equal
  // share, so an item on the border between two is split; the others come whole.
  template <class Task>
  void run_evenly(int items, int parts, const Task& task) {
    if (parts == 1 || items % threads() == 0) return run(items, [&](int item) { task(item, 0, parts); });
    const int most = ceil_div(items, threads()) + 1;  // A share reaches into at most so many items.
    run(threads() * most, [&](int index) {
      const auto edge = [&](int64_t share) { return static_cast<int>(share * items * parts / threads()); };
      const int from = edge(index / most), to = edge(index / most + 1), item = from / parts + index % most;
      const int begin = std::max(from - item * parts, 0), end = std::min(to - item * parts, parts);
      if (begin < end) task(item, begin, end);
    });
  }

  // Calls task(row) for every row, in groups large enough to be worth handing to another thread.
  template <class Task>
  void run_rows(int rows, int width, const Task& task) {
    const int group = ceil_div(4096, width);
    run(ceil_div(rows, group), [&](int index) {
      for (int row = index * group; row < std::min(rows, (index + 1) * group); ++row) task(row);
    });
  }

 private:
  struct alignas(8) Range {
    int32_t begin, end;
  };
  struct alignas(64) Share {
    std::atomic<Range> tasks{Range{0, 0}};
  };

  // The spin outlasts the gap between two kernels of a step, and is short beside a step.
  static constexpr std::chrono::microseconds kSpin{200};

  // Yields now and then: the thread that we wait for, or the event loop, may need this core.
  static void pause(int spins) {
    if (spins % 64 == 0) return std::this_thread::yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

  void announce() {
    jobs_.fetch_add(1);
    jobs_.notify_all();
  }

  void serve(int self) {
    const DefaultArithmetic arithmetic;
    for (int seen = jobs_; !stopping_; seen = await_job(seen)) work(self);
  }

  int await_job(int seen) {
    const auto deadline = std::chrono::steady_clock::now() + kSpin;
    for (int spins = 1; jobs_.load(std::memory_order_acquire) == seen; ++spins) {
      pause(spins);
      if (spins % 64 == 0 && std::chrono::steady_clock::now() > deadline) jobs_.wait(seen);
    }
    return jobs_;
  }

  void work(int self) {
    int done = 0;
    for (int offset = 0; offset < threads(); ++offset) {
      auto& tasks = shares_[(self + offset) % threads()].tasks;
      const bool own = offset == 0;
      for (Range left = tasks.load(); left.begin < left.end; left = tasks.load()) {
        const Range rest = own ? Range{left.begin + 1, left.end} : Range{left.begin, left.end - 1};
        if (!tasks.compare_exchange_weak(left, rest)) continue;
        // Read only after the claim: a job cannot be replaced while one of its tasks is open.
        call_(task_, own ? left.begin : rest.end);
        ++done;
      }
    }
    if (done) unfinished_.fetch_sub(done, std::memory_order_release);
  }

  std::vector<Share> shares_;
  const void* task_ = nullptr;
  void (*call_)(const void*, int) = nullptr;
  alignas(64) std::atomic<int> unfinished_{0};
  alignas(64) std::atomic<int> jobs_{0};
  std::atomic<bool> stopping_{false};
  std::vector<std::thread> workers_;
};

// Scratch is aligned memory that grows to the largest size asked for. Kernels keep theirs `thread_local`.
class Scratch {
 public:
  template <class T>
  T* get(size_t count) {
    const size_t lines = count * sizeof(T) / sizeof(Line) + 1;
    if (lines > lines_.size()) lines_.resize(lines);
    return reinterpret_cast<T*>(lines_.data());
  }

 private:
  struct alignas(64) Line {
    std::byte bytes[64];
  };
  std::vector<Line> lines_;
};

}  // namespace LEVEL
