#include "frontend/generation/weight_versions.h"

namespace moebius {

bool WeightVersions::add(const Output& output) {
  if (!output.weight_version) {
    return false;
  }
  const bool begins = spans_.empty() || (output.token && *output.weight_version != last());
  if (begins) {
    const std::size_t start = spans_.empty() ? 0 : spans_.back().end;
    spans_.push_back({output.weight_version, start, start});
  }
  spans_.back().end += output.token ? 1 : 0;
  return begins;
}

std::string_view WeightVersions::last() const { return spans_.empty() ? std::string_view() : *spans_.back().version; }

void WeightVersions::write_spans(JsonWriter& json) const {
  json.begin_array();
  for (const auto& [version, start, end] : spans_) {
    json.begin_object().key("version").string(*version).key("start").number(start).key("end").number(end).end_object();
  }
  json.end_array();
}

}  // namespace moebius
