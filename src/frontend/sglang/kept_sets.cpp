#include "frontend/sglang/kept_sets.h"

#include <algorithm>
#include <numeric>
#include <span>
#include <string>
#include <type_traits>

#include "frontend/generation/reply_format.h"
#include "frontend/sglang/base64.h"

namespace moebius {
namespace {

template <typename T>
void write_flat(JsonWriter& json, const std::string& name, std::span<const T> values, bool in_base64) {
  if (in_base64) {
    write_base64(json.key(name + "_b64"), std::as_bytes(values));
    json.key(name + "_b64_dtype").string(std::is_integral_v<T> ? "int32" : "float32");
  } else {
    json.key(name).numbers(values);
  }
}

}  // namespace

KeptTokens KeptForms::wanted() const {
  if (scores_mask || top_p_logprobs) {
    return KeptTokens::kScored;
  }
  return mask != Mask::kNone || top_p_ids ? KeptTokens::kIds : KeptTokens::kNone;
}

KeptForms read_kept_forms(const RequestFields& fields, const RequestFields& own, const RequestFields& sampling) {
  const RequestFields custom = sampling.object("custom_params");
  KeptForms forms{.top_p_logprobs = custom.flag("return_top_p_log_probs")};
  forms.top_p_ids = forms.top_p_logprobs || custom.flag("return_top_p_token_ids");

  const RequestFields& scoring = own.find("sampling_logprobs_mode") != nullptr ? own : sampling;
  const std::optional<std::string> scored = scoring.string("sampling_logprobs_mode");
  const bool is_flat = fields.flag("return_flat_raw_sampling_mask");
  const bool in_base64 = fields.flag("return_flat_raw_sampling_mask_b64");
  if (scored && scored != "selected" && scored != "support") {
    scoring.reject("sampling_logprobs_mode", R"(must be "selected" or "support")");
  }
  if (in_base64 && !is_flat) {
    fields.reject("return_flat_raw_sampling_mask_b64", "needs `return_flat_raw_sampling_mask`");
  }
  if (own.flag("return_sampling_mask", sampling.flag("return_sampling_mask"))) {
    const KeptForms::Mask flat = in_base64 ? KeptForms::Mask::kBase64 : KeptForms::Mask::kFlat;
    forms.mask = is_flat ? flat : KeptForms::Mask::kNested;
    forms.scores_mask = scored == "support";
  } else if (scored || is_flat) {
    fields.reject(scored ? "sampling_logprobs_mode" : "return_flat_raw_sampling_mask", "needs `return_sampling_mask`");
  }
  return forms;
}

void KeptSets::add(const TokenLists& lists) {
  ids_.insert(ids_.end(), lists.kept.begin(), lists.kept.end());
  std::ranges::transform(lists.kept_logprobs, std::back_inserter(logprobs_), finite_logprob);
  offsets_.push_back(static_cast<std::int32_t>(ids_.size()));
  sampled_logprobs_.push_back(finite_logprob(lists.sampled_logprob));
}

template <typename T>
void KeptSets::write_nested(JsonWriter& json, const std::vector<T>& values) const {
  json.begin_array();
  for (std::size_t i = 1; i < offsets_.size(); ++i) {
    json.numbers(std::span(values).subspan(offsets_[i - 1], offsets_[i] - offsets_[i - 1]));
  }
  json.end_array();
}

void KeptSets::write(JsonWriter& json, const KeptForms& forms) const {
  if (forms.top_p_ids) {
    write_base64(json.key("top_p_token_ids"), std::as_bytes(std::span(ids_)));
    write_base64(json.key("top_p_token_offsets"), std::as_bytes(std::span(offsets_)));
  }
  if (forms.top_p_logprobs) {
    write_base64(json.key("top_p_log_probs"), std::as_bytes(std::span(logprobs_)));
  }
  if (forms.mask == KeptForms::Mask::kNone) {
    return;
  }
  json.key("output_token_sampling_mask_length").number(sampled_logprobs_.size());
  if (forms.mask == KeptForms::Mask::kNested) {
    write_nested(json.key("output_token_sampling_mask"), ids_);
    json.key("output_token_sampling_logprobs");
    if (forms.scores_mask) {
      write_nested(json, logprobs_);
    } else {
      json.numbers(sampled_logprobs_);
    }
    return;
  }
  const bool in_base64 = forms.mask == KeptForms::Mask::kBase64;
  std::vector<std::int32_t> lengths(offsets_.size());
  std::adjacent_difference(offsets_.begin(), offsets_.end(), lengths.begin());
  write_flat<TokenId>(json, "output_token_sampling_mask_flat", ids_, in_base64);
  write_flat<std::int32_t>(json, "output_token_sampling_mask_row_lengths", std::span(lengths).subspan(1), in_base64);
  write_flat<float>(json, "output_token_sampling_logprobs_flat", forms.scores_mask ? logprobs_ : sampled_logprobs_,
                    in_base64);
}

}  // namespace moebius
