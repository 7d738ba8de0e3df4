// Launch lines written for vLLM and SGLang. tests/e2e/cli runs the commands themselves.
#include "cli/foreign_flags.h"

#include <gmock/gmock.h>

#include <random>
#include <string>
#include <vector>

#include "launch/option.h"

namespace moebius {
namespace {

using testing::ElementsAre;
using testing::ElementsAreArray;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::StartsWith;

using Line = std::vector<std::string>;

TranslatedLine serve(Line line) {
  OwnFlags own{{"--served-model-name", Arity::kMany},    {"--api-key", Arity::kMany},
               {"--allowed-origins", Arity::kMany},      {"--port", Arity::kOne},
               {"--disable-log-requests", Arity::kNone}, {"--no-enable-prefix-caching", Arity::kNone}};
  for (const char* flag : {"--nnodes", "--node-rank", "--dist-init-addr", "--dist-timeout"}) {
    own.emplace(flag, Arity::kOne);
  }
  for (const Option& option : launch_options()) {
    own.emplace(option.flag, option.value.type == OptionType::kToggle ? Arity::kNone : Arity::kOne);
  }
  line.insert(line.begin(), "serve");
  return {line, own};
}

Line translate(const Line& given) {
  const TranslatedLine line = serve(given);
  EXPECT_THAT(line.refusals(), IsEmpty());
  return {line.words().begin() + 1, line.words().end()};
}

TEST(ForeignFlags, EveryWayOfJoiningNodesBecomesOurs) {
  const auto joining = [](const char* nodes, const char* node, const char* address) {
    return Line{"--nnodes", nodes, "--node-rank", node, "--dist-init-addr", address};
  };
  EXPECT_EQ(translate({"--nccl-init-addr", "a:5", "--node-rank=1", "--nnodes", "2"}), joining("2", "1", "a:5"));
  EXPECT_EQ(translate({"-n", "4", "-r", "3", "--master-addr", "a", "--headless"}), joining("4", "3", "a:29501"));
  EXPECT_EQ(translate({"--nnodes", "2", "-r", "0", "--master-addr", "fd00::1", "--master-port", "7"}),
            joining("2", "0", "[fd00::1]:7"));
  Line by_replicas = joining("4", "3", "a:9");
  by_replicas.insert(by_replicas.begin(), {"--ranks", "32"});
  EXPECT_EQ(translate({"-dp", "32", "-dpl", "8", "-dpr", "24", "-dpa", "a", "-dpp", "9", "--headless"}), by_replicas);
  EXPECT_THAT(translate({"--master-addr", "a", "-dpr", "0"}), IsEmpty());

  EXPECT_THAT(serve({"--nnodes", "2", "--headless"}).refusals(), ElementsAre(HasSubstr("give it --node-rank")));
  EXPECT_THAT(serve({"-dp", "4", "-dpl", "2", "-dpr", "1"}).refusals(), ElementsAre(HasSubstr("different sizes")));
  EXPECT_THAT(serve({"-dp", "4", "-dpl", "3"}).refusals(), ElementsAre(HasSubstr("different sizes")));
  EXPECT_THAT(serve({"--master-port", "65536"}).refusals(), ElementsAre(StartsWith("--master-port: ")));
}

TEST(ForeignFlags, AnyMixOfFlagsIsTranslatedFlagByFlag) {
  struct Case {
    Line theirs;
    Line ours;
    bool refused = false;
  };
  const std::vector<Case> flags = {
      {{"-tp", "4"}, {"--ranks", "4"}},
      {{"--context_length=4096"}, {"--max-model-len", "4096"}},
      {{"--mem-frac", "0.5"}, {"--gpu-memory-utilization", "0.5"}},
      {{"--disable-cuda-graph"}, {"--enforce-eager"}},
      {{"--no-enforce-eager"}, {"--enforce-eager=false"}},
      {{"--log_level", "INFO"}, {"--log-level", "INFO"}},
      {{"--context-length", "-1"}, {"--max-model-len", "-1"}},
      {{"--sampling-defaults", "openai"}, {"--generation-config", "vllm"}},
      {{"--chunked-prefill-size", "-1"}, {}},
      {{"--trust-remote"}, {}},
      {{"--dtype", "bfloat16"}, {}},
      {{"--no-enable-lora"}, {}},
      {{"--swap-space=16"}, {}},
      {{"--cuda-graph-bs", "1", "2", "4"}, {}},
      {{"-O3"}, {}},
      {{"-cc.pass_config.fuse", "true"}, {}},
      {{"--dtype", "half"}, {}, true},
      {{"--layout", "dp"}, {}, true},
      {{"--enforce-eagre"}, {}, true},
  };
  for (unsigned seed = 0; seed < 300; ++seed) {
    std::mt19937 random(seed);
    Line given = {"a_model"};
    Line expected = {"serve"};
    std::size_t refusals = 0;
    for (unsigned count = 0; count < seed % 8; ++count) {
      const auto& [theirs, ours, refused] = flags[random() % flags.size()];
      given.insert(given.end(), theirs.begin(), theirs.end());
      expected.insert(expected.end(), ours.begin(), ours.end());
      refusals += refused ? 1 : 0;
    }
    expected.emplace_back("a_model");
    const TranslatedLine line = serve(given);
    EXPECT_THAT(line.words(), ElementsAreArray(expected)) << "seed " << seed;
    EXPECT_EQ(line.refusals().size(), refusals) << "seed " << seed;
  }
}

TEST(ForeignFlags, WhatCannotBeHonouredIsRefusedWithTheReason) {
  const std::vector<std::pair<Line, std::string>> cases = {
      {{"--dtype", "float16"}, "--dtype float16 is not supported: activations"},
      {{"--dtype", "auto bfloat16"}, "is not supported"},
      {{"--dtype"}, "--dtype needs a value"},
      {{"--hf-token", "secret"}, "--hf-token is not supported: set HF_TOKEN"},
      {{"--tp", "4", "--ep-size", "8"}, "must divide the number of ranks"},
      {{"--tp-size", "3"}, "(--ranks was given as --tp-size)"},
      {{"--api-key", "--port", "80"}, "--api-key needs a value"},
      {{"--api-key="}, "--api-key needs a value"},
      {{"--port.number", "80"}, "has no member number"},
      {{"--allowed-origins", "[1]"}, "a list of them in JSON"},
      {{"--tool-call-parser", "pythonic"}, "there is no tool call parser 'pythonic'"},
      {{"--speculative-algoritm=EAGLE"}, "no flag --speculative-algoritm; the nearest is --speculative-algorithm"},
      {{"--max-num"}, "no flag --max-num; the nearest is --max-num-seqs"},
  };
  for (const auto& [line, reason] : cases) {
    EXPECT_THAT(serve(line).refusals(), ElementsAre(HasSubstr(reason)));
  }
}

TEST(ForeignFlags, EachReasonToIgnoreGetsOneLine) {
  EXPECT_THAT(serve({"--speculative-token-map", "a", "--block-size", "16", "--attention-backend", "fa3",
                     "--speculative-token-map", "b", "--enable-mtp"})
                  .warnings(),
              ElementsAre(StartsWith("ignoring --speculative-token-map, --enable-mtp: Moebius makes and"),
                          StartsWith("ignoring --attention-backend: ")));
}

TEST(ForeignFlags, AListEndsAtTheNextFlagOrBeforeTheOnlyModelAndReplacesAnEarlierOne) {
  EXPECT_THAT(translate({"m", "--api-key", "old", "--api-key", "-a", "b"}),
              ElementsAre("--api-key", "-a", "--api-key", "b", "m"));
  EXPECT_THAT(translate({"--api-key", "a", "org/m"}), ElementsAre("--api-key", "a", "org/m"));
  EXPECT_THAT(translate({"--api-key", "a", "b"}), ElementsAre("--api-key", "a", "--api-key", "b"));
  EXPECT_THAT(translate({"--api-key", "a", "b", "--model", "m"}), ElementsAre("--api-key", "a", "--api-key", "b", "m"));
  EXPECT_THAT(translate({"m", "--allowed-origins", R"(["*"])"}), ElementsAre("--allowed-origins", "*", "m"));
}

TEST(ForeignFlags, MembersOfJsonMayBeSetOneByOne) {
  EXPECT_EQ(translate({"--hf-overrides", R"({"a": 1})", "--hf_overrides.b_b.c", "False", "--hf-overrides.d=e"}).back(),
            R"({"a":1,"b_b":{"c":false},"d":"e"})");
}

TEST(ForeignFlags, OtherCommandsGetOnlyOurNamesAndWordsAfterTwoDashesAreLeftAlone) {
  EXPECT_THAT(TranslatedLine(Line{"generate", "--model", "m", "-tp=2", "--dtype"}, {}).words(),
              ElementsAre("generate", "m", "--ranks=2", "--dtype"));
  EXPECT_THAT(translate({"--", "--dtype"}), ElementsAre("--", "--dtype"));
}

}  // namespace
}  // namespace moebius
