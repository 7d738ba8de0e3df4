// One safetensors file. Nothing in its header is trusted until it has been checked against the file.
#pragma once

#include <sys/stat.h>

#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "model/tensor_source.h"

namespace moebius {

class SafetensorsFile final : public TensorSource {
 public:
  // Reads the header only. Throws an Error if the file is missing, damaged or cut short.
  explicit SafetensorsFile(std::filesystem::path path);

  [[nodiscard]] std::string name() const override { return path_; }
  [[nodiscard]] const std::vector<Entry>& entries() const override { return entries_; }
  void read(std::uint64_t offset, std::span<std::byte> target) const override;
  void verify_unchanged() const override;
  [[noreturn]] void throw_damaged(std::string_view how) const override;

 private:
  void read_header(std::uint64_t file_bytes);

  std::filesystem::path path_;
  std::unique_ptr<std::FILE, int (*)(std::FILE*)> file_;
  struct stat opened_{};
  std::vector<Entry> entries_;
};

}  // namespace moebius
