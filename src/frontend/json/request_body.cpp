#include "frontend/json/request_body.h"

#include <cstdlib>
#include <map>
#include <nlohmann/json.hpp>
#include <utility>

#include "frontend/json/api_error.h"

namespace moebius {
namespace {

// The library's own builder searches an ordered object for each key that it adds, and copies the object as it grows.
// In CPU time, an object of 50,000 keys took it 2.6 s and this one 54 ms; 131,072 token ids took both about 15 ms.
// Boost.JSON 1.91 took 7 and 4 ms, but it rounds integers beyond 64 bits, which chat templates must print in full, and
// cannot limit the number of values, so it would need a builder of ours too.
class Builder {
 public:
  Json root;
  std::string complaint;

  bool null() { return add(nullptr); }
  bool boolean(bool value) { return add(value); }
  bool number_integer(std::int64_t value) { return add(value); }
  bool number_unsigned(std::uint64_t value) { return add(value); }
  bool string(std::string& value) { return add(std::move(value)); }
  static bool binary(Json::binary_t& /*value*/) { return false; }
  bool start_array(std::size_t /*size*/) { return open(); }
  bool start_object(std::size_t /*size*/) { return open(); }
  bool end_array() { return add(close().values); }

  // An integer beyond 64 bits comes here too. Python keeps its digits, and so do we, as the one kind that JSON lacks.
  bool number_float(double value, const std::string& text) {
    const bool is_integer = text.find_first_not_of("-0123456789") == std::string::npos;
    return is_integer ? add(Json::binary({text.begin(), text.end()})) : add(value);
  }

  bool key(std::string& name) {
    open_.back().keys.push_back(std::move(name));
    return true;
  }

  // As in Python, a repeated key keeps its first place and its last value.
  bool end_object() {
    Container container = close();
    Json::object_t object;
    Json::object_t::Container& members = object;
    members.reserve(container.keys.size());
    std::map<std::string_view, std::size_t> places;
    for (std::size_t i = 0; i < container.keys.size(); ++i) {
      const auto [place, is_new] = places.emplace(container.keys[i], members.size());
      if (is_new) {
        members.emplace_back(container.keys[i], nullptr);
      }
      members[place->second].second = std::move(container.values[i]);
    }
    return add(std::move(object));
  }

  bool parse_error(std::size_t /*position*/, const std::string& /*token*/, const Json::exception& error) {
    // Without the library's "[json.exception...] " before it, or a quotation of any length after it.
    const std::string_view cause = error.what();
    complaint = "is not JSON: " + std::string(cause.substr(cause.find(' ') + 1, 200));
    return false;
  }

 private:
  struct Container {
    std::vector<std::string> keys;
    Json::array_t values;
  };

  bool open() {
    if (open_.size() == kMaxJsonDepth) {
      complaint = "nests more than " + std::to_string(kMaxJsonDepth) + " levels deep";
      return false;
    }
    open_.emplace_back();
    return true;
  }

  Container close() {
    Container container = std::move(open_.back());
    open_.pop_back();
    return container;
  }

  bool add(Json value) {
    if (++values_ > kMaxJsonValues) {
      complaint = "has more than " + std::to_string(kMaxJsonValues) + " JSON values";
      return false;
    }
    (open_.empty() ? root : open_.back().values.emplace_back()) = std::move(value);
    return true;
  }

  std::vector<Container> open_;
  std::size_t values_ = 0;
};

Json parse(std::string_view text, std::string_view subject, std::string_view field) {
  Builder builder;
  if (!Json::sax_parse(text, &builder) || !builder.root.is_object()) {
    const std::string complaint = builder.complaint.empty() ? "must be a JSON object" : builder.complaint;
    throw ApiError(HttpStatus::kBadRequest, std::string(subject) + " " + complaint, field);
  }
  return std::move(builder.root);
}

void append_text(const Json& value, std::string& text) {  // NOLINT(misc-no-recursion)
  if (value.is_binary()) {
    text.append(value.get_binary().begin(), value.get_binary().end());
  } else if (!value.is_structured()) {
    text += value.dump();
  } else {
    text += value.is_object() ? '{' : '[';
    for (auto item = value.begin(); item != value.end(); ++item) {
      text += item == value.begin() ? "" : ",";
      text += value.is_object() ? Json(item.key()).dump() + ":" : "";
      append_text(*item, text);
    }
    text += value.is_object() ? '}' : ']';
  }
}

}  // namespace

Json parse_request_body(std::string_view body) { return parse(body, "the body", {}); }

std::shared_ptr<const Json> parse_object(std::string_view text, std::string_view subject, std::string_view field) {
  return std::make_shared<const Json>(parse(text, subject, field));
}

JsonKind kind_of(const Json& value) {
  return value.is_number() || value.is_binary() ? JsonKind::kNumber
         : value.is_string()                    ? JsonKind::kString
         : value.is_boolean()                   ? JsonKind::kBoolean
         : value.is_array()                     ? JsonKind::kList
         : value.is_object()                    ? JsonKind::kObject
                                                : JsonKind::kNull;
}

std::string text_of(const Json& value) {
  std::string text;
  append_text(value, text);
  return text;
}

bool boolean_of(const Json& value) { return value.get<bool>(); }

double number_of(const Json& value) {
  return value.is_binary() ? std::strtod(text_of(value).c_str(), nullptr) : value.get<double>();
}

std::optional<std::uint64_t> bits_of(const Json& number) {
  return number.is_number_integer() ? std::optional(number.get<std::uint64_t>()) : std::nullopt;
}

std::string_view string_of(const Json& value) { return value.get_ref<const std::string&>(); }

std::size_t size_of(const Json& list_or_object) { return list_or_object.size(); }

const Json& item_of(const Json& list, std::size_t index) { return list.at(index); }

std::vector<JsonMember> members_of(const Json& object) {
  std::vector<JsonMember> members;
  for (const auto& [name, value] : object.get_ref<const Json::object_t&>()) {
    members.push_back({name, &value});
  }
  return members;
}

const Json* member_of(const Json& object, std::string_view name) {
  const auto found = object.find(name);
  return found == object.end() ? nullptr : &*found;
}

const Json& empty_object() {
  static const Json kEmpty = Json::object();
  return kEmpty;
}

}  // namespace moebius
