#include "team.h"

#include <atomic>
#include <chrono>
#include <thread>

namespace singax {
namespace {

using Clock = std::chrono::steady_clock;

// Waking a thread takes as long as a small kernel, so after one the helpers wait a little for the
// next. After a long kernel that would gain nothing, and XLA may have work for the threads.
constexpr std::chrono::microseconds kShortKernel{500}, kLinger{250};

// A pool that cannot queue a helper runs it at once, on the very thread that it would wait for.
thread_local bool scheduling = false;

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

// The loops of one kernel after another. It is `open` while a kernel uses it.
//
// Tasks are numbered on from one loop to the next, so a helper that is late cannot mistake one
// loop's task for another's. The loop's fields hold still while any of its tasks is unfinished.
struct Team::Board {
  alignas(64) std::atomic<Int> claimed{0};
  alignas(64) std::atomic<Int> finished{0};
  alignas(64) std::atomic<Int> posted{0};
  std::atomic<bool> open{true};
  std::atomic<Clock::time_point> wait_until{};
  Clock::time_point opened;
  Int first = 0;
  const void* body = nullptr;
  Invoke invoke = nullptr;

  struct Helper {
    Board* board;
    int member;
    std::atomic<bool> present;
  };
  const int size;
  const std::unique_ptr<Helper[]> helpers;
  Board* next = nullptr;

  explicit Board(int members) : size(members), helpers(new Helper[members]()) {
    for (int member = 0; member < size; ++member)
      helpers[member].board = this, helpers[member].member = member;
  }

  // Opens the first board that no kernel is using, or a new one. Boards are never freed, since a
  // helper may start long after its kernel has returned.
  static Board* take(int size) {
    static std::atomic<Board*> all{nullptr};
    for (Board* board = all; board; board = board->next)
      if (board->size == size && !board->open.exchange(true)) return board;
    Board* const board = new Board(size);
    for (board->next = all; !all.compare_exchange_weak(board->next, board);) continue;
    return board;
  }

  // Runs tasks until none is unclaimed.
  void work(int member) {
    for (Int task = claimed; task < posted; task = claimed) {
      if (!claimed.compare_exchange_weak(task, task + 1)) continue;
      invoke(body, task - first, member);
      ++finished;
    }
  }

  static void help(void* data) {
    Helper& helper = *static_cast<Helper*>(data);
    Board& board = *helper.board;
    if (scheduling) return helper.present.store(false);
    do {
      for (int turns = 0; board.open || Clock::now() < board.wait_until.load(); relax(turns))
        board.work(helper.member);
      helper.present = false;
      // A kernel that has just begun may have seen this helper as present.
    } while (board.open && !helper.present.exchange(true));
  }
};

Team::~Team() {
  if (!board_) return;
  const Clock::time_point now = Clock::now();
  board_->wait_until = now - board_->opened < kShortKernel ? now + kLinger : now;
  board_->open = false;
}

void Team::run(Int tasks, const void* body, Invoke invoke) {
  if (size_ == 1 || tasks <= 1) {
    for (Int task = 0; task < tasks; ++task) invoke(body, task, 0);
    return;
  }
  if (!board_) {
    board_ = Board::take(size_);
    board_->opened = Clock::now();
  }
  Board& board = *board_;
  board.first = board.posted;
  board.body = body;
  board.invoke = invoke;
  board.posted += tasks;
  scheduling = true;
  for (; present_ < std::min<Int>(size_, tasks); ++present_)
    if (Board::Helper& helper = board.helpers[present_]; !helper.present.exchange(true))
      schedule(pool_, Board::help, &helper);
  scheduling = false;
  board.work(0);
  for (int turns = 0; board.finished < board.posted;) relax(turns);
}

float* Scratch::local(int member) const {
#if defined(__SANITIZE_ADDRESS__)
  return data(member);  // The sanitizer would miss an overrun within the larger buffer.
#endif
  struct alignas(64) Buffer {
    float floats[1 << 20];
  };
  if (stride_ * sizeof(float) > sizeof(Buffer)) return data(member);
  thread_local const std::unique_ptr<Buffer> buffer(new (std::nothrow) Buffer);
  return buffer ? buffer->floats : data(member);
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
