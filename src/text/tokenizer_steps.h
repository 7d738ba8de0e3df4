// Steps of a tokenizer's pipeline, as tokenizer.json has them. Private to this folder.
#pragma once

#include <nlohmann/json.hpp>
#include <string_view>

namespace moebius {

inline nlohmann::json byte_level_step(bool add_prefix_space, bool use_regex) {
  return {
      {"type", "ByteLevel"}, {"add_prefix_space", add_prefix_space}, {"trim_offsets", true}, {"use_regex", use_regex}};
}

// Cuts a text into the matches of `words`, and spells each in bytes.
inline nlohmann::json words_as_bytes(std::string_view words, bool add_prefix_space) {
  const nlohmann::json split = {
      {"type", "Split"}, {"pattern", {{"Regex", words}}}, {"behavior", "Isolated"}, {"invert", false}};
  return {{"type", "Sequence"}, {"pretokenizers", {split, byte_level_step(add_prefix_space, false)}}};
}

}  // namespace moebius
