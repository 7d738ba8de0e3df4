// Bounds the memory that all requests together hold, such that large ones cannot crowd out ordinary ones.
#pragma once

#include <atomic>
#include <cstddef>

namespace moebius {

class ByteBudget {
 public:
  explicit ByteBudget(std::size_t total_bytes) : total_bytes_(total_bytes) {}

  // One request's share, given back when it is destroyed.
  class Lease {
   public:
    explicit Lease(ByteBudget& budget) : budget_(budget) {}
    Lease(const Lease&) = delete;
    Lease& operator=(const Lease&) = delete;
    ~Lease() { budget_.used_bytes_ -= bytes_; }

    // Returns whether the budget allows it. A request that is refused must let go of its lease soon.
    [[nodiscard]] bool grow_to(std::size_t bytes) {
      if (bytes <= bytes_) {
        return true;
      }
      const std::size_t used = budget_.used_bytes_ += bytes - bytes_;
      bytes_ = bytes;
      const std::size_t total = budget_.total_bytes_;
      return bytes <= kAlwaysAllowedBytes || used <= (bytes > total / kLargeDivisor ? total / 4 * 3 : total);
    }

   private:
    ByteBudget& budget_;
    std::size_t bytes_ = 0;
  };

 private:
  static constexpr std::size_t kAlwaysAllowedBytes = 4096;  // so that probes get through
  static constexpr std::size_t kLargeDivisor = 1024;

  std::size_t total_bytes_;
  std::atomic<std::size_t> used_bytes_ = 0;
};

}  // namespace moebius
