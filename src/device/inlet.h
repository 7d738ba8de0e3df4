// Where a trainer's broadcasts arrive on one card: a buffer outside the arenas, and a queue of its own.
#pragma once

#include <cstddef>
#include <span>

namespace moebius {

// It may outlive its back end. Any thread may use it, one at a time, and only while no rank has work queued.
class Inlet {
 public:
  virtual ~Inlet() = default;

  // Directs the calling thread's calls, and so NCCL's, to its card.
  virtual void make_current() = 0;
  // As NCCL takes it.
  virtual void* stream() = 0;
  // Whether the queue is empty. Throws if the card has failed.
  virtual bool is_idle() = 0;

  virtual std::span<std::byte> buffer() = 0;
  // Replaces the buffer, and what it held. Throws an Error if there is no room, and leaves it empty.
  virtual void resize(std::size_t bytes) = 0;
  // These two are queued. The ranges of a copy must not overlap.
  virtual void copy_within(std::size_t to, std::size_t from, std::size_t bytes) = 0;
  virtual void clear() = 0;
};

}  // namespace moebius
