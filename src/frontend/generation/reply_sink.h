// Where a generation's reply goes, piece by piece: to a client in some dialect, or to a caller in this process.
#pragma once

#include <functional>

#include "frontend/generation/reply_decoder.h"
#include "frontend/json/api_error.h"

namespace moebius {

// A reply is begin(), then add() and flush() any number of times, and then finish(); fail() may end it at any point.
// These calls come from one thread at a time, and must not block. If the workers are stopped, the sink is just dropped.
class ReplySink {
 public:
  virtual ~ReplySink() = default;

  // Once the engine has all the choices.
  virtual void begin() {}
  virtual void add(int choice, Piece piece) = 0;
  // No more pieces are at hand for now.
  virtual void flush() {}
  virtual void finish() = 0;
  virtual void fail(const ApiError& error) = 0;

  // Whether the reply has the prompts in it, which adds to the work of writing it.
  [[nodiscard]] virtual bool repeats_prompt() const { return false; }
  // `cancel` ends the generation, which then fails.
  virtual void on_abandon(std::function<void()> cancel) = 0;
  // Any thread may call it, the engine's too. Runs `work`, which takes microseconds, on another.
  virtual void run_quick(std::function<void()> work) = 0;
};

}  // namespace moebius
