// Replies that are made of messages with headers, as gpt-oss writes them.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <random>

#include "text/reasoning_parser.h"
#include "text/reply_syntax.h"
#include "text/tool_call_parser.h"

namespace moebius {
namespace {

const ReasoningFormat& kHarmony = reasoning_format_named("gpt-oss");
const ToolFormat& kHarmonyTools = tool_format_named("gpt-oss");

const std::string kNextMessage = "<|end|><|start|>assistant";
const std::string kAnalysis = "<|channel|>analysis<|message|>";
const std::string kFinal = "<|channel|>final<|message|>";

struct Messages {
  std::string reasoning;
  std::string text;
  std::string calls;  // each as NAME(ARGUMENTS
  bool operator==(const Messages&) const = default;
};

void PrintTo(const Messages& read, std::ostream* out) {
  *out << "reasoning [" << read.reasoning << "] text [" << read.text << "] calls [" << read.calls << "]";
}

struct MessageReading {
  const ToolFormat* tools = &kHarmonyTools;
  bool by_the_model = true;
  bool exact = false;
  std::size_t piece_bytes = 1000;
};

Messages read_messages(std::string_view text, const MessageReading& how = {}) {
  ReasoningParser parser(&kHarmony, ReasoningPhase::kUndecided, how.tools);
  if (how.exact) {
    parser.keep_answer_exact();
  }
  Messages read;
  std::string answer;
  for (std::size_t at = 0; at < text.size(); at += how.piece_bytes) {
    parser.push(text.substr(at, how.piece_bytes), read.reasoning, answer);
  }
  parser.finish(read.reasoning, answer, how.by_the_model);
  ToolCallParser calls(kHarmonyTools, false);
  std::vector<ToolCallPart> parts;
  calls.push(answer, read.text, parts);
  calls.finish(read.text, parts);
  for (const ToolCallPart& part : parts) {
    read.calls += part.name + "(" + part.arguments;
  }
  return read;
}

TEST(Messages, ThePromptsEndGivesThePhase) {
  using enum ReasoningPhase;
  EXPECT_EQ(phase_after(kHarmony, "<|start|>user<|message|>" + kAnalysis + "?" + kNextMessage, ""), kUndecided);
  EXPECT_EQ(phase_after(kHarmony, kNextMessage + kAnalysis, ""), kInside);
  EXPECT_EQ(phase_after(kHarmony, kNextMessage + kFinal, ""), kAnswer);
  EXPECT_EQ(phase_after(kHarmony, kNextMessage + kFinal + "It is", "It is"), kAnswer);
}

TEST(Messages, AreRecoveredHoweverTheyAreCut) {
  std::mt19937 random(3);
  const auto any_of = [&](const std::vector<std::string>& choices) { return choices[random() % choices.size()]; };
  const auto words = [&] {
    std::string text = "a";
    for (std::size_t left = random() % 5; left > 0; --left) {
      text += any_of({"\n", " ", "é", "<", "<|", "<|end", "<|end|>`", "<|start|>", "<|message|>", " to=functions.g"});
    }
    return text + ".";
  };
  const auto join = [](std::string& all, const std::string& more) { all += (all.empty() ? "" : "\n") + more; };
  for (int round = 0; round < 2000; ++round) {
    Messages expected;
    std::string text;
    for (std::size_t left = random() % 4; left > 0; --left) {
      const std::string body = words();
      const bool reasons = random() % 2 == 0;
      join(reasons ? expected.reasoning : expected.text, body);
      text += reasons ? any_of({kAnalysis, "<|channel|>analysis to=browser.open code<|message|>"})
                      : "<|channel|>commentary<|message|>";
      text += body + any_of({kNextMessage, "<|start|>assistant", "<|end|>"});
    }
    if (round % 2 == 0) {
      const std::string body = words();
      join(expected.text, body);
      text += any_of({kFinal, "<|channel|>final <|constrain|>json<|message|>"}) + body + any_of({"", "<|end|>"});
    } else {
      const std::string arguments = R"({"a": ")" + any_of({"", kNextMessage + kFinal}) + R"("})";
      expected.calls = "get.é-1(" + arguments;
      text += any_of({"<|channel|>commentary to=functions.get.é-1", " to=functions.get.é-1<|channel|>commentary",
                      "<|channel|>analysis to=functions.get.é-1",
                      "<|channel|>commentary to=functions.get.é-1<|channel|>commentary"});
      text += any_of({"", " json", " <|constrain|>json", "<|constrain|>json"}) + "<|message|>" + arguments;
    }
    ASSERT_EQ(read_messages(text, {.piece_bytes = 1 + (random() % 9)}), expected) << text;
  }
}

TEST(Messages, LoseNothingIfTheMarkersAreKept) {
  std::mt19937 random(4);
  const std::vector<std::string> words = {"<|end|>", "<|start|>", "assistant", "<|channel|>", "<|message|>", "analysis",
                                          "final",   " to=",      "<",         "\n",          " ",           "é"};
  for (int round = 0; round < 5000; ++round) {
    ReasoningParser parser(&kHarmony, ReasoningPhase::kUndecided, nullptr, true);
    std::string text;
    std::string reasoning;
    std::string answer;
    for (std::size_t left = random() % 14; left > 0; --left) {
      const std::string& word = words[random() % words.size()];
      text += word;
      parser.push(word, reasoning, answer);
    }
    parser.finish(reasoning, answer, round % 2 == 0);
    ASSERT_THAT(reasoning + answer, testing::UnorderedElementsAreArray(text)) << text;
  }
}

TEST(Messages, WhatIsNoHeaderIsText) {
  for (const std::string& text :
       {std::string(" to"), std::string("Hello <|message|>"), std::string("<|channel|>final Hi"),
        "<|channel|>" + std::string(kMaxHeaderBytes, 'a') + "<|message|>"}) {
    EXPECT_EQ(read_messages(text), (Messages{.text = text}));
  }
}

TEST(Messages, AHeaderThatIsCutShortIsDropped) {
  EXPECT_EQ(read_messages(kAnalysis + "So." + kNextMessage + "<|channel|>fin", {.by_the_model = false}),
            (Messages{"So."}));
}

TEST(Messages, SeveralCallsAreAllFound) {
  EXPECT_EQ(read_messages(" to=functions.f<|message|>{}" + kNextMessage + R"( to=functions.g<|message|>{"a":1})"),
            (Messages{.calls = R"(f({}g({"a":1})"}));
}

TEST(Messages, ACallThatNobodyAwaitsIsReasoning) {
  EXPECT_EQ(read_messages("<|channel|>commentary to=functions.f<|message|>{}", {.tools = nullptr}), (Messages{"{}"}));
}

TEST(Messages, AnExactAnswerMayQuoteAHeader) {
  EXPECT_EQ(read_messages(kFinal + kNextMessage + kAnalysis, {.exact = true}),
            (Messages{.text = kNextMessage + kAnalysis}));
}

}  // namespace
}  // namespace moebius
