// A request's JSON, parsed in time and memory proportional to its size. The JSON library's header is heavy, so the
// few questions that readers ask of a value are functions here.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace moebius {

// Copying or printing a value recurses.
inline constexpr std::size_t kMaxJsonDepth = 64;
// A value takes many times more memory than its text.
inline constexpr std::size_t kMaxJsonValues = std::size_t{1} << 23U;

// Ordered, because chat templates and schemas see keys in the order that the client wrote them.
using Json = nlohmann::ordered_json;

// Throws an ApiError unless `body` is a JSON object.
Json parse_request_body(std::string_view body);

// The same, for those who do without the library's header. Errors begin with `subject`.
std::shared_ptr<const Json> parse_object(std::string_view text, std::string_view subject = "the body",
                                         std::string_view field = {});

enum class JsonKind : std::uint8_t { kNull, kBoolean, kNumber, kString, kList, kObject };

struct JsonMember {
  std::string_view name;
  const Json* value;
};

JsonKind kind_of(const Json& value);
std::string text_of(const Json& value);

// Each is for values of its kind alone.
bool boolean_of(const Json& value);
double number_of(const Json& value);
std::optional<std::uint64_t> bits_of(const Json& number);  // if it is an integer of 64 bits, signed or not
std::string_view string_of(const Json& value);
std::size_t size_of(const Json& list_or_object);
const Json& item_of(const Json& list, std::size_t index);
std::vector<JsonMember> members_of(const Json& object);
const Json* member_of(const Json& object, std::string_view name);

const Json& empty_object();

}  // namespace moebius
