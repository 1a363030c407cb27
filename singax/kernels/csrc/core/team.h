// Parallel loops on borrowed threads, and their scratch memory.
#pragma once

#include <memory>
#include <new>

#include "simd.h"

namespace singax {

// The calling thread, and helpers from XLA's pool that stay for all the loops of one kernel, and
// after a short kernel for the next.
//
// Tasks go to whichever thread is free, so a result must not depend on who ran what. The caller
// waits only for tasks that have begun: a busy pool slows a kernel down, and cannot deadlock it.
class Team {
 public:
  struct Pool;  // XLA's, which only ffi.cc knows.

  Team() = default;  // The calling thread alone.
  Team(Pool* pool, int size) : pool_(pool), size_(size) {}
  Team(const Team&) = delete;
  ~Team();

  int size() const { return size_; }

  // Calls body(task, member) for each task below `tasks`. `member` is below size(), and no two
  // tasks run at once with the same one. The body must not throw.
  template <typename Body>
  void run(Int tasks, const Body& body) {
    run(tasks, &body, [](const void* erased, Int task, int member) {
      (*static_cast<const Body*>(erased))(task, member);
    });
  }

  // Calls body(begin, end) on ranges that cover `count` items of about `floats` floats each.
  template <typename Body>
  void split(Int count, Int floats, const Body& body) {
    const Int step = ceil_div(kFloatsPerTask, std::max<Int>(floats, 1));
    run(ceil_div(count, step),
        [&](Int task, int) { body(task * step, std::min(count, (task + 1) * step)); });
  }

 private:
  static constexpr Int kFloatsPerTask = 16384;
  using Invoke = void (*)(const void* body, Int task, int member);
  struct Board;

  void run(Int tasks, const void* body, Invoke invoke);

  Pool* pool_ = nullptr;
  int size_ = 1, present_ = 1;
  Board* board_ = nullptr;
};

struct Range {
  Int first, count;
};

// The `index`th of `parts` ranges that share out `size`, in multiples of `unit`.
inline Range share(Int size, Int unit, Int parts, Int index) {
  const Int units = ceil_div(size, unit), first = units * index / parts * unit;
  return {first, std::min(size, units * (index + 1) / parts * unit) - first};
}

// Runs work(data) on a thread of the pool.
void schedule(Team::Pool* pool, void (*work)(void*), void* data);

// Uninitialised floats in `parts` equal parts, each of which starts a cache line.
class Scratch {
 public:
  explicit Scratch(Int floats, Int parts = 1)
      : stride_(round_up(floats, 16)), data_(new (kLine) float[stride_ * parts]) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() { operator delete[](data_, kLine); }

  float* data(Int part = 0) const { return data_ + part * stride_; }

  // A task's working memory: part `member`, or a buffer that the thread keeps if that is enough.
  // Memory that another core wrote last is slow to take over. A task can use one at a time.
  float* local(int member) const;

  // Adds all of the first `parts` parts into part 0, in order.
  void sum(Team& team, Int parts) const;

 private:
  static constexpr std::align_val_t kLine{64};
  Int stride_;
  float* data_;
};

// A row length of at least `floats` that is an odd number of cache lines. Rows at such a distance
// spread over all of a cache's sets; at a power of two they would evict one another.
constexpr Int staggered(Int floats) { return (ceil_div(floats, 16) | 1) * 16; }

}  // namespace singax
