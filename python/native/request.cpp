#include "request.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstdint>
#include <format>
#include <string_view>
#include <utility>

#include "base/sampling.h"
#include "frontend/json/api_error.h"

namespace moebius::python {
namespace {

namespace nb = nanobind;

double to_number(nb::handle value) {
  double number = 0.0;
  return !nb::isinstance<nb::bool_>(value) && nb::try_cast(value, number) ? number : kNotANumber;
}

std::vector<TokenId> to_token_ids(nb::handle list) {
  if (!nb::isinstance<nb::list>(list)) {
    return {kNotAnInteger};
  }
  std::vector<TokenId> ids;
  ids.reserve(nb::len(list));
  for (const nb::handle id : nb::borrow<nb::list>(list)) {
    ids.push_back(as_integer(to_number(id)));
  }
  return ids;
}

template <typename Value>
Value cast_or_reject(std::string_view name, nb::handle given, std::string_view complaint) {
  Value value{};
  if (!nb::try_cast(given, value)) {
    throw ApiError::in_field(name, complaint);
  }
  return value;
}

// Sets a member from the entry of that name, unless that is missing or None.
class EntryReader {
 public:
  explicit EntryReader(nb::dict entries) : entries_(std::move(entries)) {}

  void operator()(std::string_view name, auto& member) const {
    if (const nb::object value = entries_.attr("get")(std::string(name)); !value.is_none()) {
      read(name, value, member);
    }
  }

 private:
  using Name = std::string_view;

  template <typename Value>
  static void read(Name name, nb::handle value, std::optional<Value>& member) {
    read(name, value, member.emplace());
  }
  static void read(Name /*name*/, nb::handle value, double& member) { member = to_number(value); }
  static void read(Name /*name*/, nb::handle value, int& member) { member = as_integer(to_number(value)); }
  static void read(Name /*name*/, nb::handle value, std::vector<TokenId>& ids) { ids = to_token_ids(value); }
  static void read(Name name, nb::handle value, bool& member) {
    member = cast_or_reject<bool>(name, value, "must be True or False");
  }

  static void read(Name name, nb::handle value, std::string& member) {
    member = cast_or_reject<std::string>(name, value, "must be a string");
  }

  // Signed or not.
  static void read(Name name, nb::handle value, std::uint64_t& bits) {
    std::int64_t number = 0;
    if (nb::isinstance<nb::int_>(value) && nb::try_cast(value, number)) {
      bits = static_cast<std::uint64_t>(number);
    } else if (!nb::isinstance<nb::int_>(value) || !nb::try_cast(value, bits)) {
      throw ApiError::in_field(name, "must be an integer of at most 64 bits");
    }
  }

  static void read(Name name, nb::handle value, std::vector<std::string>& strings) {
    constexpr std::string_view kComplaint = "must be a string or a list of strings";
    strings = nb::isinstance<nb::str>(value) ? std::vector{cast_or_reject<std::string>(name, value, kComplaint)}
                                             : cast_or_reject<std::vector<std::string>>(name, value, kComplaint);
  }

  static void read(Name name, nb::handle value, std::vector<std::pair<TokenId, double>>& biases) {
    for (const auto [token, bias] : cast_or_reject<nb::dict>(name, value, "must map token ids to numbers")) {
      biases.emplace_back(as_integer(to_number(token)), to_number(bias));
    }
  }

  nb::dict entries_;
};

std::optional<int> read_logprob_count(const EntryReader& read, std::string_view name) {
  std::optional<int> count;
  read(name, count);
  if (count && (*count < 0 || *count > kMaxTopLogprobs)) {
    throw ApiError::in_field(name, std::format("must be None or an integer from 0 to {}", kMaxTopLogprobs));
  }
  return count;
}

}  // namespace

PromptRequest read_request(nb::handle prompt, std::string json, const nb::dict& params) {
  PromptRequest request{.json = std::move(json)};
  if (nb::isinstance<nb::str>(prompt)) {
    request.prompt = cast_or_reject<std::string>("prompt", prompt, "has a lone surrogate, which is not text");
  } else if (!prompt.is_none()) {
    request.prompt = to_token_ids(prompt);
  }

  const EntryReader read(params);
  SamplingParams& typed = request.params;
  for_each_common_field(typed, {}, read);
  read("max_tokens", typed.max_tokens);
  typed.until_full = params.contains("max_tokens") && !typed.max_tokens;
  read("seed", typed.seed);
  std::optional<std::string> mode;
  read("logprobs_mode", mode);
  request.logprobs_mode = mode ? std::optional(logprobs_mode_named(*mode, "logprobs_mode")) : std::nullopt;
  read("logprob_token_ids", typed.named_tokens);
  read("return_sampling_mask", request.return_sampling_mask);
  read("cache_salt", typed.cache_salt);
  read("return_routed_experts", typed.return_routed_experts);
  typed.top_logprobs = read_logprob_count(read, "logprobs").value_or(0);
  request.prompt_logprobs = read_logprob_count(read, "prompt_logprobs");
  return request;
}

}  // namespace moebius::python
