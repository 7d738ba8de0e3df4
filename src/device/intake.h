// How a rank takes weights from device memory outside its arena. Nothing here costs anything until it is first used.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>

namespace moebius {

struct WeightCopy;

// Drop it only while no rank has work queued.
using DeviceMemory = std::shared_ptr<std::byte>;

// Bytes of an allocation that another process has made on a card.
struct SharedMemory {
  using Handle = std::array<std::byte, 64>;

  Handle allocation{};
  std::uint64_t offset = 0;
  std::uint64_t bytes = 0;
  std::optional<Handle> written;  // an event that passes once they hold their values
};

// For the rank's own thread, except where it says otherwise.
class Intake {
 public:
  virtual ~Intake() = default;

  // The rank's, as CUDA numbers them. None on the CPU.
  [[nodiscard]] virtual std::optional<int> card() const = 0;

  // Any thread, while no rank waits for another. Throws an Error if there is no room.
  virtual DeviceMemory allocate(std::size_t bytes) = 0;
  // Returns once the bytes hold their values. Throws an Error if they cannot be mapped, or pass the allocation's end.
  virtual DeviceMemory open(const SharedMemory& shared) = 0;

  // Any thread. Queues a copy between any two of the host's memory and the cards'.
  virtual void copy(void* target, const void* source, std::size_t bytes) = 0;
  // Queues the zeroing of memory from allocate().
  virtual void clear(void* target, std::size_t bytes) = 0;

  // Queues them, to run in any order or at once, but after all that was queued before.
  virtual void place(std::span<const WeightCopy> copies) = 0;
  // Waits for the queue. Returns the lowest tag among the copies since the last call that met a value out of range.
  virtual std::optional<int> finish() = 0;
};

}  // namespace moebius
