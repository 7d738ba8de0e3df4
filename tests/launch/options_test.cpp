// The table of launch options, the readers of their values, and their spelling as keywords.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <format>
#include <random>
#include <string>
#include <vector>

#include "base/error.h"
#include "launch/keywords.h"
#include "launch/option.h"
#include "launch/option_text.h"

namespace moebius {
namespace {

using namespace std::string_literals;
using testing::HasSubstr;
using testing::StartsWith;

LaunchOptions given(const std::vector<Keyword>& keywords) { return read_keywords("model", keywords); }

std::string refusal(const std::vector<Keyword>& keywords) {
  try {
    given(keywords);
  } catch (const Error& error) {
    return error.what();
  }
  return "nothing was refused";
}

std::string keyword_of(const Option& option) {
  std::string keyword(option.flag.substr(2));
  std::ranges::replace(keyword, '-', '_');
  return keyword;
}

TEST(OptionTable, EveryRowHasItsOwnFlagAndTakesItsDefaultAndChoices) {
  for (const Option& option : launch_options()) {
    SCOPED_TRACE(option.flag);
    EXPECT_EQ(find_option(option.flag), &option);
    EXPECT_FALSE(option.help.empty());
    EXPECT_EQ(option.value.type == OptionType::kChoice, !option.value.choices.empty());
    EXPECT_EQ(with_keywords(std::format("use {}.", option.flag)), "use " + keyword_of(option) + ".");
    std::vector<std::string> values = option.value.choices;
    if (!option.value.default_text.empty()) {
      values.push_back(option.value.default_text);
    }
    for (const std::string& value : values) {
      EXPECT_NO_THROW(given({{keyword_of(option), value}})) << value;
    }
  }
}

TEST(OptionTable, EveryRowThatIsNotFreeTextRefusesNonsenseByItsKeyword) {
  for (const Option& option : launch_options()) {
    const OptionType type = option.value.type;
    if (type != OptionType::kText && type != OptionType::kPath && type != OptionType::kJson) {
      EXPECT_THAT(refusal({{keyword_of(option), "nan"s}}), StartsWith(keyword_of(option) + ": "));
    }
  }
}

TEST(OptionTable, ShowsTheDefaultsThatTheEngineHas) {
  EXPECT_EQ(find_option("--max-num-seqs")->value.default_text, std::to_string(DeploymentOptions().max_num_seqs));
  EXPECT_EQ(find_option("--max-model-len")->value.default_text, "");
  EXPECT_TRUE(find_option("--enable-prefix-caching")->is_on_by_default());
  EXPECT_FALSE(find_option("--enforce-eager")->is_on_by_default());
}

TEST(Keywords, SetTheirFields) {
  const LaunchOptions options = given({{"ranks", "8"s},
                                       {"device", "cpu"s},
                                       {"load_format", "dummy"s},
                                       {"layout", "ep"s},
                                       {"max_model_len", "2K"s},
                                       {"gpu_memory_utilization", "0.5"s},
                                       {"switch_policy", "rollout"s},
                                       {"log_level", "WARNING"s},
                                       {"enforce_eager", true}});
  EXPECT_EQ(options.model, "model");
  EXPECT_EQ(options.backend.ranks, 8);
  EXPECT_EQ(options.device, DeviceChoice::kCpu);
  EXPECT_TRUE(options.dummy_weights);
  EXPECT_EQ(options.engine.runtime.deployment.first_layout, Layout::kEp);
  EXPECT_TRUE(options.engine.pinned);
  EXPECT_EQ(options.engine.runtime.deployment.max_model_len, 2048);
  EXPECT_EQ(options.backend.memory_utilization, 0.5);
  EXPECT_EQ(options.engine.policy.kind, PolicyKind::kRollout);
  EXPECT_EQ(options.log_level, "warning");
  EXPECT_FALSE(options.engine.runtime.graphs);
}

TEST(OptionTable, AnEmptyParserIsUnset) {
  LaunchOptions options;
  const OptionValue& parser = find_option("--reasoning-parser")->value;
  parser.set(options, "qwen3");
  EXPECT_EQ(options.chat.reasoning_parser, "qwen3");
  parser.set(options, "");
  EXPECT_EQ(options.chat.reasoning_parser, std::nullopt);
}

TEST(Keywords, AToggleGoesByItsOppositeAndAsksForNothingAtItsDefault) {
  EXPECT_FALSE(given({{"switching", false}}).engine.runtime.deployment.switching);
  EXPECT_TRUE(given({{"switching", true}}).engine.runtime.deployment.switching);
  EXPECT_FALSE(given({{"no_switching", true}}).engine.runtime.deployment.switching);
  EXPECT_FALSE(given({{"disable_radix_cache", true}, {"enable_prefix_caching", true}}).engine.prefix_cache);
  EXPECT_FALSE(given({{"enable_prefix_caching", false}, {"disable_radix_cache", false}}).engine.prefix_cache);
}

TEST(Keywords, ThoseOfOtherEnginesWork) {
  const LaunchOptions options = given({{"ep_size", "4"s},
                                       {"tensor_parallel_size", "4"s},
                                       {"max_model_len", "-1"s},
                                       {"dtype", "bfloat16"s},
                                       {"trust_remote_code", true},
                                       {"disable_log_stats", true}});
  EXPECT_EQ(options.backend.ranks, 4);
  EXPECT_EQ(options.engine.runtime.deployment.max_model_len, std::nullopt);
}

TEST(Keywords, DataParallelismMakesRanksAndTuningIsIgnored) {
  const LaunchOptions options = given({{"data_parallel_size", "4"s},
                                       {"tensor_parallel_size", "2"s},
                                       {"enable_expert_parallel", true},
                                       {"enable_lora", false},
                                       {"compilation_config", "{}"s},
                                       {"seed", "7"s}});
  EXPECT_EQ(options.backend.ranks, 8);
  EXPECT_FALSE(options.engine.pinned);
  EXPECT_EQ(options.chat.seed, 7);
}

TEST(Keywords, ThoseForNodesPassOnlyForOne) {
  EXPECT_NO_THROW(given({{"nnodes", "1"s}, {"node_rank", "0"s}, {"dist_init_addr", "a:5"s}, {"master_addr", "a"s}}));
  EXPECT_THAT(refusal({{"nnodes", "2"s}, {"master_addr", "a"s}}), StartsWith("nnodes 2 is not supported"));
  EXPECT_THAT(refusal({{"dp_size", "4"s}, {"data_parallel_size_local", "2"s}}), StartsWith("nnodes 2 is not"));
}

TEST(Keywords, ErrorsNameThem) {
  EXPECT_EQ(refusal({{"max_modle_len", "8"s}, {"ranks", "2"s}, {"enable_lora", true}}),
            "2 options cannot be used:\n"
            "  this keyword was not expected: max_modle_len; the nearest is max_model_len\n"
            "  enable_lora is not supported: merge the adapter into the checkpoint");
  EXPECT_EQ(refusal({{"tp_size", "3"s}}), "ranks: 3 not in {1,2,4,8,16,32} (ranks was given as tp_size)");
  EXPECT_THAT(refusal({{"dtype", "float16"s}}), StartsWith("dtype float16 is not supported"));
  EXPECT_THAT(refusal({{"kv_cache_dtype", "fp8_e5m2"s}}), StartsWith("kv_cache_dtype: fp8_e5m2 not in"));
  EXPECT_THAT(refusal({{"no_ranks", true}}), HasSubstr("not expected: no_ranks"));
  EXPECT_THAT(refusal({{"revision", true}}), StartsWith("revision needs a value"));
  EXPECT_THAT(refusal({{"revision", ""s}}), StartsWith("revision is empty"));
  EXPECT_THAT(with_keywords(refusal({{"switch_high", "4"s}, {"switch_low", "5"s}})), StartsWith("switch_low, 5,"));
  EXPECT_THAT(with_keywords(refusal({{"ep_size", "2"s}})), StartsWith("ep_size 2 is not supported"));
}

TEST(Keywords, TakeThePlaceOfOurFlagsAlone) {
  EXPECT_EQ(with_keywords("no models--a--ranks or --other; lower --max-num-seqs (--ranks) --"),
            "no models--a--ranks or --other; lower max_num_seqs (ranks) --");
}

TEST(OptionText, RefusesWhatCouldBeMisread) {
  for (const char* text : {"", "0100", "0x10", "2,5", "1.5", "1e3", "nan", "inf", "0", "2147483648", "4kk", "k"}) {
    EXPECT_THROW(read_token_count(text, range_from(1)), Error) << text;
  }
  EXPECT_EQ(read_token_count("32_768", range_from(1)), 32768);
  EXPECT_EQ(read_token_count("0.5M", range_from(1)), 1 << 19);
}

TEST(OptionText, ReadsBackAnyNumberThatIsInRange) {
  std::mt19937 random(1);
  for (int round = 0; round < 1000; ++round) {
    const int count = std::uniform_int_distribution(1, 2'000'000)(random);
    EXPECT_EQ(read_token_count(std::format("{}", count), range_from(count)), count);
    EXPECT_EQ(read_token_count(std::format("{}k", count), range_from(1)), count * 1000);
    EXPECT_EQ(read_token_count(std::format("{}K", count), range_from(1)), count * 1024);
    EXPECT_THROW(read_integer(std::format("{}", count), range_from(count + 1)), Error);
    const double share = std::uniform_real_distribution(0.0, 1.0)(random) / count;
    EXPECT_EQ(read_number(std::format("{}", share), {0.0, 1.0, "a share"}), share);
  }
}

}  // namespace
}  // namespace moebius
