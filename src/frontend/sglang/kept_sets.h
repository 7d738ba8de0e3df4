// The tokens that each of a reply's samples was drawn from, in SGLang's forms and in those of slime's patch to it.
#pragma once

#include <cstdint>
#include <vector>

#include "base/token_lists.h"
#include "frontend/json/json_writer.h"
#include "frontend/json/request_fields.h"

namespace moebius {

struct KeptForms {
  enum class Mask : std::uint8_t { kNone, kNested, kFlat, kBase64 };

  Mask mask = Mask::kNone;   // SGLang's
  bool scores_mask = false;  // it has every kept token's logprob, and not only the sample's
  bool top_p_ids = false;    // slime's
  bool top_p_logprobs = false;

  [[nodiscard]] KeptTokens wanted() const;
};

// `own` has the prompt's share of the fields that may be lists.
KeptForms read_kept_forms(const RequestFields& fields, const RequestFields& own, const RequestFields& sampling);

class KeptSets {
 public:
  void add(const TokenLists& lists);
  // As members of meta_info.
  void write(JsonWriter& json, const KeptForms& forms) const;

 private:
  template <typename T>
  void write_nested(JsonWriter& json, const std::vector<T>& values) const;

  std::vector<TokenId> ids_;
  std::vector<float> logprobs_;  // of those, if they are scored
  std::vector<std::int32_t> offsets_{0};
  std::vector<float> sampled_logprobs_;
};

}  // namespace moebius
