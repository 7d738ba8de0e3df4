// SGLang's compact form of an array: its little-endian bytes in base64.
#pragma once

#include <cstddef>
#include <span>

#include "frontend/json/json_writer.h"

namespace moebius {

void write_base64(JsonWriter& json, std::span<const std::byte> bytes);

}  // namespace moebius
