#include "frontend/generation/sampling_fields.h"

#include <charconv>
#include <optional>
#include <string>
#include <utility>

#include "frontend/json/request_limits.h"

namespace moebius {
namespace {

double number_in(const Json& value) { return kind_of(value) == JsonKind::kNumber ? number_of(value) : kNotANumber; }

// Sets a member of SamplingParams from the field of that name, if there is one.
class ParamReader {
 public:
  explicit ParamReader(const RequestFields& fields) : fields_(fields) {}

  void operator()(std::string_view name, auto& member) const {
    if (const Json* value = fields_.find(name)) {
      read(name, *value, member);
    }
  }

 private:
  using Name = std::string_view;

  template <typename Value>
  void read(Name name, const Json& value, std::optional<Value>& member) const {
    read(name, value, member.emplace());
  }
  static void read(Name /*name*/, const Json& value, double& member) { member = number_in(value); }
  static void read(Name /*name*/, const Json& value, int& member) { member = as_integer(number_in(value)); }
  static void read(Name /*name*/, const Json& value, std::vector<TokenId>& ids) { ids = read_token_ids(value); }
  void read(Name name, const Json& /*value*/, bool& member) const { member = fields_.flag(name); }
  void read(Name name, const Json& /*value*/, std::vector<std::string>& strings) const {
    strings = fields_.strings(name, kMaxStopStrings);
  }

  void read(Name name, const Json& /*value*/, std::vector<std::pair<TokenId, double>>& biases) const {
    for (const auto& [key, bias] : members_of(fields_.object(name).json())) {
      TokenId token = 0;
      const auto [end, error] = std::from_chars(key.data(), key.data() + key.size(), token);
      if (error != std::errc() || end != key.data() + key.size()) {
        fields_.reject(name, "names `" + excerpt(key) + "`, which is no token id");
      }
      biases.emplace_back(token, number_in(*bias));
    }
  }

  const RequestFields& fields_;
};

}  // namespace

SamplingParams read_sampling_params(const RequestFields& fields, const ServedModel& model, const FieldNames& names) {
  SamplingParams params{.path = fields.path_of("")};
  for_each_common_field(params, names, ParamReader(fields));
  params.include_stop_str_in_output = params.include_stop_str_in_output || fields.flag("no_stop_trim");
  validate(params, model, names);
  return params;
}

void read_vllm_params(const RequestFields& fields, SamplingParams& params) {
  params.seed = fields.bits("seed");
  params.bad_words = fields.strings("bad_words", kMaxBadWords);
  if (const Json* allowed = fields.find("allowed_token_ids")) {
    params.allowed_token_ids = read_token_ids(*allowed);
  }
  if (const auto budget = fields.integer("thinking_token_budget", -1); budget != -1) {
    params.thinking_token_budget = budget;
  }
}

void read_cache_keys(const RequestFields& fields, SamplingParams& params) {
  params.cache_salt = read_name(fields, "cache_salt").value_or("");
  params.extra_key = read_name(fields, "extra_key").value_or("");
}

LogprobsMode read_logprobs_mode(const RequestFields& fields, LogprobsMode otherwise) {
  const std::optional<std::string> given = fields.string("logprobs_mode");
  return given ? logprobs_mode_named(*given, fields.path_of("logprobs_mode")) : otherwise;
}

SamplingSettings read_settings(const RequestFields& fields, const SamplingSettings& otherwise) {
  SamplingParams params;
  for_each_setting(params, ParamReader(fields));
  validate_settings(params);
  return settings_of(params, otherwise);
}

std::vector<TokenId> read_token_ids(const Json& list) {
  if (kind_of(list) != JsonKind::kList) {
    return {kNotAnInteger};
  }
  std::vector<TokenId> ids(size_of(list));
  for (std::size_t i = 0; i < ids.size(); ++i) {
    ids[i] = as_integer(number_in(item_of(list, i)));
  }
  return ids;
}

std::vector<const Json*> read_prompts(const RequestFields& fields, std::string_view name, int samples) {
  const Json& given = fields.require(name);
  if (kind_of(given) != JsonKind::kList || size_of(given) == 0 || kind_of(item_of(given, 0)) == JsonKind::kNumber) {
    return {&given};
  }
  if (size_of(given) * samples > kMaxChoices) {
    fields.reject(name, "is too large a batch: prompts times `n` may be at most " + std::to_string(kMaxChoices));
  }
  std::vector<const Json*> batch(size_of(given));
  for (std::size_t i = 0; i < batch.size(); ++i) {
    batch[i] = &item_of(given, i);
  }
  return batch;
}

void refuse(const RequestFields& fields, std::span<const Unsupported> table, std::string_view where) {
  for (const auto& [name, neutral, also_neutral] : table) {
    const Json* value = fields.find(name);
    if (value != nullptr && text_of(*value) != neutral && text_of(*value) != also_neutral) {
      std::string complaint = std::string("is not supported").append(where).append(": leave it out");
      fields.reject(name, complaint.append(neutral.empty() ? "" : " or send ").append(neutral));
    }
  }
}

}  // namespace moebius
