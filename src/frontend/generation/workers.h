// The threads for whatever is too slow for the engine's or a connection's. Each task has threads of its own for each
// size of input, so work waits only behind its like: a huge prompt or a costly schema holds up no ordinary request.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>

namespace moebius {

enum class TaskKind : std::uint8_t {
  kRead,     // parsing and tokenizing a request
  kCompile,  // building a grammar
  kMask,     // finding the tokens that a grammar allows next
  kWrite,    // formatting a long reply
};

enum class WorkSize : std::uint8_t { kSmall, kMedium, kLarge };

// Threads start when they are first needed. Any thread may post.
class Workers {
 public:
  Workers();
  ~Workers();

  // `bytes` is roughly the size of what `work` reads or writes. `work` must not throw.
  void post(TaskKind kind, std::size_t bytes, std::function<void()> work);
  void post(TaskKind kind, WorkSize size, std::function<void()> work);

  // Waits for the work under way, and drops the rest and all that is posted later. Call it before destroying what the
  // work uses: the engine, the model and the responders' server.
  void stop();

 private:
  struct Queues;
  std::unique_ptr<Queues> queues_;
};

}  // namespace moebius
