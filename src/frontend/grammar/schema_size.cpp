#include "frontend/grammar/schema_size.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace moebius {
namespace {

constexpr double kTextBytesPerSubschema = 64.0;
constexpr int kMaxWrittenOutDepth = 512;
constexpr double kBeyondAnyLimit = 1e15;  // finite, because it is multiplied by 0

constexpr auto kCombiningKeywords = std::to_array<std::string_view>({"$ref", "allOf", "anyOf", "oneOf"});
constexpr auto kNestingKeywords = std::to_array<std::string_view>(
    {"properties", "patternProperties", "additionalProperties", "items", "prefixItems", "additionalItems"});
constexpr auto kAnnotationKeywords = std::to_array<std::string_view>(
    {"$anchor", "$comment", "$defs", "$id", "$schema", "default", "definitions", "deprecated", "description",
     "discriminator", "examples", "id", "readOnly", "title", "writeOnly"});

bool is_keyword_of(const auto& keywords, std::string_view name) {
  return std::ranges::find(keywords, name) != keywords.end();
}

// Which references in a schema are replaced by their targets.
enum class Copying : std::uint8_t { kNone, kOutermost, kAll };

Copying copying_in(const std::vector<JsonMember>& members) {
  std::size_t parts = 0;
  bool nests = false;
  bool constrains = false;
  for (const auto& [name, value] : members) {
    const JsonKind kind = kind_of(*value);
    if (is_keyword_of(kCombiningKeywords, name) && kind != JsonKind::kObject) {
      parts += name == "allOf" ? size_of(*value) : 1;
    } else if (!is_keyword_of(kAnnotationKeywords, name)) {
      constrains = true;
      const bool is_literal = name == "const" || name == "enum";
      nests = nests || (kind != JsonKind::kBoolean && (is_literal || is_keyword_of(kNestingKeywords, name)));
    }
  }
  if (parts > 1 || (parts == 1 && nests)) {
    return Copying::kAll;
  }
  return parts == 1 && constrains ? Copying::kOutermost : Copying::kNone;
}

struct SchemaExtent {
  double size = 1.0;
  double branches = 1.0;    // each of which gets a copy of a schema that this one is intersected with
  double properties = 0.0;  // each of which gets a copy of that schema's `wildcards`
  double wildcards = 0.0;   // the size of what applies to properties that it does not name

  void intersect(const SchemaExtent& other) {
    const double filled = (properties * other.wildcards) + (other.properties * wildcards);
    size = std::min((size * other.branches) + (other.size * branches) + filled, kBeyondAnyLimit);
    branches = std::min(branches * other.branches, kBeyondAnyLimit);
    properties += other.properties;
    wildcards += other.wildcards;
  }

  void contain(const SchemaExtent& inner) {
    size += inner.size;
    branches = std::max(branches, inner.branches);
    properties = std::max(properties, inner.properties);
    wildcards += inner.wildcards;
  }
};

// It remembers no target's size, which in a recursive schema depends on the way there.
class SchemaSizer {
 public:
  SchemaSizer(const Json& root, double most) : root_(root), steps_left_(most) {}

  std::optional<double> total() {
    survey(root_);
    double size = 0.0;
    for (refer_to(&root_); !unmeasured_.empty() && steps_left_ >= 0.0;) {
      const Json* target = unmeasured_.back();
      unmeasured_.pop_back();
      size += measure(*target, Copying::kNone, 0).size;
    }
    if (intersects_ && (unresolved_ || (refers_ && (inner_id_ || (old_draft_ && inner_old_id_))))) {
      return std::nullopt;
    }
    return steps_left_ < 0.0 ? kBeyondAnyLimit : size;
  }

 private:
  void survey(const Json& value) {
    for (std::size_t i = 0; kind_of(value) == JsonKind::kList && i < size_of(value); ++i) {
      survey(item_of(value, i));
    }
    if (kind_of(value) != JsonKind::kObject) {
      return;
    }
    const std::vector<JsonMember> members = members_of(value);
    intersects_ = intersects_ || copying_in(members) != Copying::kNone;
    for (const auto& [name, member] : members) {
      if (kind_of(*member) == JsonKind::kString) {
        refers_ = refers_ || name == "$ref";
        inner_id_ = inner_id_ || (name == "$id" && &value != &root_);
        inner_old_id_ = inner_old_id_ || (name == "id" && &value != &root_);
        old_draft_ = old_draft_ || (name == "$schema" && string_of(*member).find("draft-04") != std::string::npos);
      }
      survey(*member);
    }
  }

  // The members of an object or the items of a list, by their steps in a JSON pointer.
  const std::map<std::string, const Json*, std::less<>>& steps_from(const Json& value) {
    const auto [entry, is_new] = steps_.try_emplace(&value);
    if (is_new && kind_of(value) == JsonKind::kObject) {
      for (const auto& [name, member] : members_of(value)) {
        std::string step;
        for (const char letter : name) {
          step += letter == '~' ? "~0" : (letter == '/' ? "~1" : std::string(1, letter));
        }
        entry->second[step] = member;
      }
    }
    for (std::size_t i = 0; is_new && kind_of(value) == JsonKind::kList && i < size_of(value); ++i) {
      entry->second[std::to_string(i)] = &item_of(value, i);
    }
    return entry->second;
  }

  const Json* resolve(std::string_view reference) {
    if ((reference != "#" && !reference.starts_with("#/")) || reference.find('%') != std::string_view::npos) {
      return nullptr;
    }
    const Json* target = &root_;
    for (reference.remove_prefix(1); target != nullptr && !reference.empty();) {
      const std::string_view step = reference.substr(1, reference.find('/', 1) - 1);
      reference.remove_prefix(1 + step.size());
      const auto& steps = steps_from(*target);
      const auto found = steps.find(step);
      target = found == steps.end() ? nullptr : found->second;
    }
    return target;
  }

  // Every target is also compiled once for itself.
  void refer_to(const Json* target) {
    if (referred_.insert(target).second) {
      unmeasured_.push_back(target);
    }
  }

  double measure_text(std::size_t bytes) {
    const double size = static_cast<double>(bytes) / kTextBytesPerSubschema;
    steps_left_ -= size;
    return size;
  }

  SchemaExtent measure_reference(std::string_view reference, Copying copying, int depth) {
    measure_text(reference.size());
    const Json* target = resolve(reference);
    if (target == nullptr) {
      unresolved_ = true;
      return {};
    }
    refer_to(target);
    if (copying == Copying::kNone || !being_copied_.insert(target).second) {
      return {.size = 0.0};
    }
    const SchemaExtent extent = measure(*target, copying, depth);
    being_copied_.erase(target);
    return extent;
  }

  SchemaExtent measure_combination(const JsonMember& keyword, Copying copying, int depth) {
    if (keyword.name == "$ref" && kind_of(*keyword.value) == JsonKind::kString) {
      return measure_reference(string_of(*keyword.value), copying, depth);
    }
    SchemaExtent all{.size = 0.0};
    double branches = 0.0;
    for (std::size_t i = 0; kind_of(*keyword.value) == JsonKind::kList && i < size_of(*keyword.value); ++i) {
      const SchemaExtent part = measure(item_of(*keyword.value, i), copying, depth);
      keyword.name == "allOf" ? all.intersect(part) : all.contain(part);
      branches += keyword.name == "allOf" ? 0.0 : part.branches;
    }
    all.branches = std::max(all.branches, branches);
    return all;
  }

  SchemaExtent measure_nested(const JsonMember& keyword, Copying copying, int depth) {
    const Json& value = *keyword.value;
    const auto count = static_cast<double>(size_of(value));
    SchemaExtent all{.size = 0.0};
    if (kind_of(value) == JsonKind::kList) {
      all.branches = std::max(count, 1.0);
      for (std::size_t i = 0; i < size_of(value); ++i) {
        all.contain(measure(item_of(value, i), copying, depth));
      }
    } else if (kind_of(value) != JsonKind::kObject) {
      return all;
    } else if (keyword.name == "properties" || keyword.name == "patternProperties") {
      all.properties = count;
      for (const auto& [name, member] : members_of(value)) {
        all.size += measure_text(name.size());
        all.contain(measure(*member, copying, depth));
      }
    } else {
      all = measure(value, copying, depth);
    }
    if (keyword.name == "additionalProperties" || keyword.name == "patternProperties") {
      all.wildcards = all.size;
    }
    return all;
  }

  SchemaExtent measure(const Json& schema, Copying copying, int depth) {
    steps_left_ -= depth > kMaxWrittenOutDepth ? kBeyondAnyLimit : 1.0;
    if (steps_left_ < 0.0 || kind_of(schema) != JsonKind::kObject) {
      return {};
    }
    const std::vector<JsonMember> members = members_of(schema);
    copying = std::max(copying, copying_in(members));
    SchemaExtent own;
    SchemaExtent combined{.size = 0.0};
    for (const JsonMember& member : members) {
      if (is_keyword_of(kCombiningKeywords, member.name)) {
        combined.intersect(measure_combination(member, copying, depth + 1));
      } else if (is_keyword_of(kNestingKeywords, member.name)) {
        own.contain(measure_nested(member, copying == Copying::kAll ? copying : Copying::kNone, depth + 1));
      } else if (!is_keyword_of(kAnnotationKeywords, member.name)) {
        own.size += measure_text(member.name.size() + text_of(*member.value).size());
      }
    }
    if (own.size == 1.0) {  // it has no constraint to copy
      combined.size += 1.0;
      return combined;
    }
    own.intersect(combined);
    return own;
  }

  const Json& root_;
  double steps_left_;
  std::map<const Json*, std::map<std::string, const Json*, std::less<>>> steps_;
  std::set<const Json*> referred_;
  std::vector<const Json*> unmeasured_;
  std::set<const Json*> being_copied_;

  bool intersects_ = false;
  bool refers_ = false;
  bool unresolved_ = false;
  // An inner "$id", or "id" in draft 4, changes where the pointers within it start.
  bool inner_id_ = false;
  bool inner_old_id_ = false;
  bool old_draft_ = false;
};

}  // namespace

std::optional<double> written_out_size(const Json& schema, double most) { return SchemaSizer(schema, most).total(); }

}  // namespace moebius
