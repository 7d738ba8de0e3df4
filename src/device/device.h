// One rank's share of the hardware: an arena, and a queue that runs copies and operations in the order given.
#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <memory>
#include <span>

#include "device/exchange.h"
#include "device/ops.h"

namespace moebius {

class Intake;

// Recorded operations, to be queued again with the same pointers and sizes.
class Graph {
 public:
  virtual ~Graph() = default;
  virtual void launch() = 0;
};

// A point in a device's queue that the host can wait for.
class Event {
 public:
  virtual ~Event() = default;
  virtual void record() = 0;
  // Returns once the queue has passed the last record(). Throws if the device or an exchange failed. Any thread.
  virtual void wait() = 0;
  // The device's time between two events of its own, both of which it has passed.
  [[nodiscard]] virtual double seconds_since(const Event& earlier) const = 0;
};

// A call may return before its work is done, or, on the CPU, do it on the spot; so each rank needs its own thread.
class Device {
 public:
  virtual ~Device() = default;

  // Zero-filled at first. The back end's workspace is its first Backend::workspace_bytes().
  virtual std::span<std::byte> arena() = 0;

  // Call once on the thread that will use ops(), exchange(), capture() and graphs.
  virtual void bind_thread() = 0;

  virtual Ops& ops() = 0;
  virtual Exchange& exchange() = 0;
  virtual Intake& intake() = 0;

  // Any thread may copy and wait. Host memory must stay untouched until the copy has been waited for, and should
  // come from Backend::allocate_host, or the copy may block. A copy that is not small may wait behind those of other
  // ranks on the same card, so it must not be queued while they wait for this one.
  static constexpr std::size_t kSmallCopyBytes = std::size_t{1} << 20U;
  virtual void upload(void* target, const void* host, std::size_t bytes) = 0;
  // As small copies, however large.
  void upload_in_pieces(void* target, const void* host, std::size_t bytes) {
    for (std::size_t done = 0; done < bytes; done += kSmallCopyBytes) {
      upload(static_cast<std::byte*>(target) + done, static_cast<const std::byte*>(host) + done,
             std::min(bytes - done, kSmallCopyBytes));
    }
  }
  virtual void download(void* host, const void* source, std::size_t bytes) = 0;
  void download_in_pieces(void* host, const void* source, std::size_t bytes) {
    for (std::size_t done = 0; done < bytes; done += kSmallCopyBytes) {
      download(static_cast<std::byte*>(host) + done, static_cast<const std::byte*>(source) + done,
               std::min(bytes - done, kSmallCopyBytes));
    }
  }
  // Returns once the queue is empty. Throws if the device or an exchange failed.
  virtual void wait() = 0;

  // Call these two only while no rank has work queued: on a shared card they can stall behind a waiting peer.
  virtual std::unique_ptr<Event> make_event() = 0;
  // Records, without running them, the operations and exchanges of one whole step or of whole layers.
  // Needs Backend::has_graphs().
  virtual std::unique_ptr<Graph> capture(const std::function<void()>& step) = 0;
};

}  // namespace moebius
