#include "team.h"

#include <atomic>
#include <thread>

namespace singax {
namespace {

// One turn of a wait loop. Long waits yield, in case the awaited thread needs this core.
void relax(int& turns) {
  if (++turns % 256 == 0) return std::this_thread::yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

// Tasks are numbered on from one loop to the next, so a helper that is late cannot mistake one
// loop's task for another's. The loop's fields hold still while any of its tasks is unfinished.
struct Team::Board {
  alignas(64) std::atomic<Int> claimed{0};
  alignas(64) std::atomic<Int> finished{0};
  alignas(64) std::atomic<Int> posted{0};
  std::atomic<bool> closed{false};
  Int first = 0;
  const void* body = nullptr;
  Invoke invoke = nullptr;

  // Runs tasks until none is unclaimed.
  void work(int member) {
    for (Int task = claimed; task < posted; task = claimed) {
      if (!claimed.compare_exchange_weak(task, task + 1)) continue;
      invoke(body, task - first, member);
      ++finished;
    }
  }

  struct Helper {
    std::shared_ptr<Board> board;  // A helper may start after the kernel has returned.
    int member;
  };

  static void help(void* data) {
    const std::unique_ptr<Helper> helper(static_cast<Helper*>(data));
    for (int turns = 0; !helper->board->closed; relax(turns)) helper->board->work(helper->member);
  }
};

Team::~Team() {
  if (board_) board_->closed = true;
}

void Team::run(Int tasks, const void* body, Invoke invoke) {
  if (size_ == 1 || tasks <= 1) {
    for (Int task = 0; task < tasks; ++task) invoke(body, task, 0);
    return;
  }
  if (!board_) board_ = std::make_shared<Board>();
  for (; present_ < std::min<Int>(size_, tasks); ++present_)
    schedule(pool_, Board::help, new Board::Helper{board_, present_});
  Board& board = *board_;
  board.first = board.posted;
  board.body = body;
  board.invoke = invoke;
  board.posted += tasks;
  board.work(0);
  for (int turns = 0; board.finished < board.posted;) relax(turns);
}

void Scratch::sum(Team& team, Int parts) const {
  if (parts == 1) return;
  team.split(stride_ / 16, 16 * parts, [&](Int begin, Int end) {
    for (Int part = 1; part < parts; ++part)
      for (Int i = 16 * begin; i < 16 * end; i += kLanes)
        store(data_ + i, load(data_ + i) + load(data(part) + i));
  });
}

}  // namespace singax
