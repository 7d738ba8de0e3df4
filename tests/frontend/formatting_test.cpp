#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <atomic>
#include <future>
#include <latch>
#include <limits>
#include <set>
#include <thread>
#include <vector>

#include "frontend/generation/workers.h"
#include "frontend/grammar/grammar_cost.h"
#include "frontend/json/api_error.h"
#include "frontend/json/json_writer.h"
#include "frontend/json/request_body.h"
#include "frontend/openai/reply.h"
#include "frontend/openai/request.h"

namespace moebius {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

constexpr float kInfinity = std::numeric_limits<float>::infinity();

ServedModel model_without_text() { return {.name = "a \"model\"", .spec = {.vocabulary = 100, .end_tokens = {7, 8}}}; }

TEST(JsonWriter, PlacesCommasAtEveryDepth) {
  std::string out;
  JsonWriter json(out);
  json.begin_object().key("a").begin_array().end_array().key("b").begin_array().number(-1).null();
  json.begin_object().end_object().boolean(true).end_array().raw(R"("c":1)").key("d").string("").end_object();
  EXPECT_EQ(out, R"({"a":[],"b":[-1,null,{},true],"c":1,"d":""})");
}

TEST(JsonWriter, EscapesOnlyWhatItMust) {
  using namespace std::string_view_literals;
  std::string out;
  JsonWriter(out).string("é\"\\\n\0\x1F/z"sv);
  EXPECT_EQ(out, R"("é\"\\\n\u0000\u001f/z")");
}

TEST(JsonWriter, WritesShortestNumbersAndNoInfinity) {
  std::string out;
  JsonWriter(out).number(0.1F).number(-1e-30F).number(kInfinity).number(std::numeric_limits<std::uint64_t>::max());
  EXPECT_EQ(out, "0.1,-1e-30,null,18446744073709551615");
}

TEST(ApiError, MendsTheBytesThatItQuotes) {
  EXPECT_EQ(ApiError::in_field("stop", "is \xFF").json(),
            R"({"error":{"message":"`stop` is �","type":"invalid_request_error","param":"stop","code":null}})");
}

TEST(RequestBody, KeepsTheOrderOfKeysAndTheLastOfTwoValues) {
  EXPECT_EQ(text_of(*parse_object(R"({"z": 1, "a": [{}, [], -2, 0.5, null, true], "z": {"y": "é", "b": 0}})")),
            R"({"z":{"y":"é","b":0},"a":[{},[],-2,0.5,null,true]})");
}

TEST(Workers, LargeWorkHoldsUpNeitherSmallWorkNorOtherKinds) {
  std::promise<void> release;
  std::promise<void> read;
  std::promise<void> written;
  std::atomic<int> large_begun = 0;
  Workers workers;
  const std::shared_future<void> released = release.get_future();
  for (int i = 0; i < 64; ++i) {
    workers.post(TaskKind::kRead, 32U << 20U, [&, released] {
      ++large_begun;
      released.wait();
    });
  }
  workers.post(TaskKind::kRead, 100, [&] { read.set_value(); });
  workers.post(TaskKind::kWrite, 32U << 20U, [&] { written.set_value(); });
  read.get_future().wait();
  written.get_future().wait();
  EXPECT_LE(large_begun, 1);
  release.set_value();
}

TEST(Workers, APoolStopsGrowingAtSixteenThreads) {
  constexpr int kJobs = 100;
  std::latch posted(1);
  std::latch done(kJobs);
  std::vector<std::thread::id> threads(kJobs);
  Workers workers;
  for (std::thread::id& thread : threads) {
    workers.post(TaskKind::kRead, 100, [&] {
      posted.wait();
      thread = std::this_thread::get_id();
      done.count_down();
    });
  }
  posted.count_down();
  done.wait();
  EXPECT_LE(std::set(threads.begin(), threads.end()).size(), 16);
}

TEST(OpenAiRequest, MapsFieldsOntoTheEngines) {
  const ServedModel model = model_without_text();
  const GenerationRequest parsed = read_completion_request(
      R"({"prompt": [1, 2], "temperature": 0.5, "top_p": 0.25, "top_k": 3, "seed": -1, "logprobs": 4, "echo": true,
          "max_tokens": 9.0, "stop_token_ids": [5], "stream": true, "priority": -3})",
      model, 100);
  const Request& request = parsed.requests.at(0);
  EXPECT_THAT(request.prompt, ElementsAre(1, 2));
  EXPECT_THAT(request.sampling,
              testing::FieldsAre(0.5F, 0.25F, 3, 4, std::numeric_limits<std::uint64_t>::max(), 0.0F, false));
  EXPECT_THAT(request.stop_tokens, ElementsAre(5, 7, 8));
  EXPECT_EQ(request.max_tokens, 9);
  EXPECT_EQ(request.priority, -3);
  EXPECT_TRUE(request.prompt_logprobs);
  EXPECT_TRUE(parsed.stream);
}

TEST(OpenAiRequest, RefusesToHoldAHugeReplyButStreamsIt) {
  const ServedModel model = model_without_text();
  const std::string huge = R"({"prompt": [1], "n": 1024, "max_tokens": 40000, "stream": )";
  EXPECT_THAT([&] { read_completion_request(huge + "false}", model, 65536); },
              testing::ThrowsMessage<ApiError>(HasSubstr("stream the reply")));
  EXPECT_EQ(read_completion_request(huge + "true}", model, 65536).requests.size(), 1024);
}

TEST(OpenAiRequest, CountsTopLogprobsTowardsAHeldReply) {
  const ServedModel model = model_without_text();
  const std::string large = R"({"prompt": [1], "n": 100, "max_tokens": 4000, "logprobs": )";
  EXPECT_THROW(read_completion_request(large + "20}", model, 65536), ApiError);
  EXPECT_EQ(read_completion_request(large + "1}", model, 65536).requests.size(), 100);
}

TEST(GrammarCost, EstimatesAShortSchemaByWhatIsCopied) {
  const auto estimate = [](const std::string& sibling) {
    std::string schema = R"({"$ref": "#/$defs/10", "$defs": {"0": {})";
    for (int level = 1; level <= 10; ++level) {
      const std::string link =
          R"({"$ref": "#/$defs/)" + std::to_string(level - 1) + R"(", ")" + sibling + R"(": "object"})";
      schema.append(",\"").append(std::to_string(level)).append(R"(": {"properties": {"a": )").append(link);
      schema.append(R"(, "b": )").append(link).append("}}");
    }
    GrammarCost cost;
    cost.add_schema(*parse_object(schema + "}}"));
    return cost.estimate(schema.size());
  };
  EXPECT_GT(estimate("type").work_bytes, 100 * estimate("title").work_bytes);
  EXPECT_GT(estimate("type").held_bytes, 10 * estimate("title").held_bytes);
}

TEST(OpenAiReply, GivesImpossibleTokensAFiniteLogprob) {
  const ServedModel model = model_without_text();
  const OutputToken token{.token = 3, .logprob = std::numeric_limits<float>::quiet_NaN(), .top = {{4, -kInfinity}}};
  const std::vector<Piece> pieces{{.output = {.token = token, .finish = Finish::kLength}}};
  const std::string reply =
      make_completion_format(model, {{.tokens = {1}}}, {.logprobs = true, .top_logprobs = 1})->whole({&pieces, 1});
  EXPECT_THAT(reply, HasSubstr(R"("token_logprobs":[-9999],"top_logprobs":[{"token_id:4":-9999,"token_id:3":-9999}])"));
  EXPECT_THAT(reply, HasSubstr(R"("model":"a \"model\"")"));
}

}  // namespace
}  // namespace moebius
