// The limits on requests that are too large to run in a test: the most is read, and one more is refused.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>

#include "frontend/grammar/schema_literals.h"
#include "frontend/grammar/schema_size.h"
#include "frontend/json/api_error.h"
#include "frontend/json/request_body.h"
#include "frontend/openai/request.h"
#include "frontend/sglang/request.h"

namespace moebius {
namespace {

std::string list_of_ones(int count) {
  std::string list = "[1";
  for (int i = 1; i < count; ++i) {
    list += ",1";
  }
  return list + "]";
}

// `fields` gives the members of a completion's request with that many of something.
void expect_limit(int most, const std::string& named, const auto& fields) {
  const ServedModel model{.spec = {.vocabulary = 8192}};
  const auto read = [&](int count) { return read_completion_request("{" + fields(count) + "}", model, 1 << 20); };
  EXPECT_FALSE(read(most).requests.empty());
  EXPECT_THAT([&] { read(most + 1); }, testing::ThrowsMessage<ApiError>(testing::HasSubstr(named)));
}

TEST(RequestLimits, OnPromptTokens) {
  expect_limit(16384, "16777216", [](int count) { return R"("n": 1024, "prompt": )" + list_of_ones(count); });
  expect_limit(2048, "4194304",
               [](int count) { return R"("n": 128, "echo": true, "logprobs": 15, "prompt": )" + list_of_ones(count); });
}

TEST(RequestLimits, OnAReplyThatIsHeld) {
  expect_limit(2048, "4194304", [](int count) {
    return R"("n": 128, "logprobs": 15, "prompt": [1], "max_tokens": )" + std::to_string(count);
  });
}

TEST(RequestLimits, OnJsonValues) {
  const auto parse = [](int values) { return parse_object(R"({"a": )" + list_of_ones(values - 2) + "}"); };
  EXPECT_NE(parse(1 << 23), nullptr);
  EXPECT_THAT([&] { parse((1 << 23) + 1); }, testing::ThrowsMessage<ApiError>(testing::HasSubstr("8388608")));
}

TEST(RequestLimits, OnRoutedExperts) {
  ServedModel model{.spec = {.vocabulary = 8192}};
  model.spec.layers = 64;
  model.spec.experts_per_token = 8;
  const auto read = [&](int tokens) {
    const std::string sampling = R"({"n": 128, "max_new_tokens": )" + std::to_string(tokens - 1) + "}";
    return read_generate_request(
        R"({"input_ids": [1], "return_routed_experts": true, "sampling_params": )" + sampling + "}", model, 1 << 20);
  };
  EXPECT_FALSE(read(2048).requests.empty());
  EXPECT_THAT([&] { read(2049); }, testing::ThrowsMessage<ApiError>(testing::HasSubstr("134217728")));
}

TEST(RequestLimits, OnBiases) {
  expect_limit(4096, "4096", [](int count) {
    std::string biases = R"("prompt": [1], "logit_bias": {"0": 1)";
    for (int token = 1; token < count; ++token) {
      biases.append(",\"").append(std::to_string(token)).append("\": 1");
    }
    return biases + "}";
  });
}

TEST(SchemaSize, AnAlternativeCountsOnceUnlessAConstraintIsCopiedIntoIt) {
  EXPECT_EQ(written_out_size(*parse_object(R"({"anyOf": [{}, {}, {}], "title": "a"})"), 100), 4.0);
  EXPECT_GT(written_out_size(*parse_object(R"({"anyOf": [{}, {}, {}], "type": "null"})"), 100), 6.0);
}

std::string gathered(std::string_view schema) { return with_literals_gathered(*parse_object(schema)); }

TEST(SchemaLiterals, AreGatheredAtAnyDepth) {
  EXPECT_EQ(gathered(R"({"items":{"anyOf":[{"const":1,"title":"a"},{},{"type":"string","enum":["b"]},{}]}})"),
            R"({"items":{"anyOf":[{},{"enum":[1,"b"]}]}})");
  EXPECT_EQ(gathered(R"({"properties":{"type":{"oneOf":[{"const":"a"},{"const":2}]}}})"),
            R"({"properties":{"type":{"oneOf":[{"enum":["a",2]}]}}})");
}

TEST(SchemaLiterals, AreLeftWhereTheMeaningWouldChange) {
  for (const std::string_view schema : {
           R"({"type":"integer","enum":[1,1.5]})",
           R"({"anyOf":[{"const":1,"minimum":2},{"const":"a","enum":["b"]},{"type":"string","const":1}]})",
           R"({"oneOf":[{"const":1},{"const":1}]})",
           R"({"oneOf":[{"const":1},{"const":1.0}]})",
           R"({"oneOf":[{"const":1},{"type":"integer"}]})",
           R"({"const":{"anyOf":[{"const":1},{"const":2}]}})",
           R"({"properties":{"type":"string","const":"a"}})",
           R"({"$defs":{"a":{"anyOf":[{"const":1},{"const":2}]}},"$ref":"#/$defs/a/anyOf/1"})",
       }) {
    EXPECT_EQ(gathered(schema), schema);
  }
}

}  // namespace
}  // namespace moebius
