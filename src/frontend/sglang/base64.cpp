#include "frontend/sglang/base64.h"

#include <simdutf.h>

#include <bit>
#include <string>

namespace moebius {

void write_base64(JsonWriter& json, std::span<const std::byte> bytes) {
  static_assert(std::endian::native == std::endian::little);
  std::string quoted(simdutf::base64_length_from_binary(bytes.size()) + 2, '"');
  simdutf::binary_to_base64(reinterpret_cast<const char*>(bytes.data()), bytes.size(), quoted.data() + 1);
  json.raw(quoted);
}

}  // namespace moebius
