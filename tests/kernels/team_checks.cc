// Runs `Team` on pools that XLA's would be only by chance. It exits with 1 if a check fails.
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <thread>

#include "core/columns.h"

namespace singax {

// A thread for each helper, or if it is `full` none, as when XLA's queue has no room.
struct Team::Pool {
  bool full;
  std::atomic<int> running{0};

  ~Pool() {
    while (running) std::this_thread::yield();
  }
};

void schedule(Team::Pool* pool, void (*work)(void*), void* data) {
  if (pool->full) return work(data);
  ++pool->running;
  std::thread([=] { work(data), --pool->running; }).detach();
}

void check(bool holds, const char* claim) {
  if (!holds) std::fprintf(stderr, "not true: %s\n", claim), std::_Exit(1);
}

void run_kernels(Team::Pool* pool, int size) {
  for (int kernel = 0; kernel < 100; ++kernel) {
    Team team(pool, size);
    for (const Int tasks : {2, 50, 1, 7}) {
      std::vector<int> runs(tasks), by_member(size);
      team.run(tasks, [&](Int task, int member) {
        check(++by_member.at(member) == 1, "no two tasks have one member at once");
        if (task % 16 == 0) std::this_thread::yield();
        ++runs.at(task), --by_member[member];
      });
      check(runs == std::vector<int>(tasks, 1), "each task runs once");
    }
  }
}

// Whether `count` examples of `rows` by 64 floats go to one thread each.
bool apart(int threads, Int count, Int rows) {
  Team::Pool pool{true};
  Team team(&pool, threads);
  bool alone = false;
  each_example(team, count, Chunks(rows, 64), [&](Team& own, Int) { alone = own.size() == 1; });
  return alone;
}

}  // namespace singax

int main() {
  using namespace singax;
  for (const bool full : {false, true}) {
    Team::Pool pool{full};
    std::vector<std::thread> callers;
    for (const int size : {2, 5, 5}) callers.emplace_back(run_kernels, &pool, size);
    for (std::thread& caller : callers) caller.join();
  }
  check(apart(64, 32, 1024), "32 examples of 4 chunks keep 32 threads busy, and not 4");
  check(!apart(2, 1, 1024) && !apart(64, 4, 65536), "threads share a few large examples");
}
