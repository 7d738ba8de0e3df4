#include "backend/cpu/cpu_inlet.h"

#include <algorithm>
#include <format>
#include <vector>

#include "backend/cpu/machine.h"
#include "base/error.h"

namespace moebius::cpu {
namespace {

class CpuInlet final : public Inlet {
 public:
  void make_current() override {}
  void* stream() override { return nullptr; }
  bool is_idle() override { return true; }
  std::span<std::byte> buffer() override { return buffer_; }

  void resize(std::size_t bytes) override {
    buffer_ = std::vector<std::byte>();
    if (bytes > usable_memory_bytes()) {
      throw Error(std::format("the host has no room for a bucket of {} MiB; send smaller ones", bytes >> 20U));
    }
    buffer_.resize(bytes);
  }

  void copy_within(std::size_t to, std::size_t from, std::size_t bytes) override {
    std::copy_n(&buffer_[from], bytes, &buffer_[to]);
  }
  void clear() override { std::ranges::fill(buffer_, std::byte{}); }

 private:
  std::vector<std::byte> buffer_;
};

}  // namespace

std::unique_ptr<Inlet> make_cpu_inlet() { return std::make_unique<CpuInlet>(); }

}  // namespace moebius::cpu
