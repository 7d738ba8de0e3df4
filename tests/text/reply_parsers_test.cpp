// The parsers of reasoning and of tool calls, one after the other as the server uses them.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <format>
#include <random>

#include "text/reasoning_parser.h"
#include "text/reply_syntax.h"
#include "text/stream_decoder.h"
#include "text/tool_call_parser.h"

namespace moebius {
namespace {

using enum ReasoningPhase;
using Calls = std::vector<ToolCallPart>;

const ReasoningFormat& kThinkTags = reasoning_format_named("qwen3");
const ToolFormat& kHermesTools = tool_format_named("hermes");
const ToolFormat& kGraniteTools = tool_format_named("granite");

struct Reply {
  std::string reasoning;
  std::string text;
  Calls calls;
  bool operator==(const Reply&) const = default;
};

void PrintTo(const Reply& reply, std::ostream* out) {
  *out << "reasoning [" << reply.reasoning << "] text [" << reply.text << "]";
  for (const ToolCallPart& call : reply.calls) {
    *out << " call " << call.index << " [" << call.name << "] [" << call.arguments << "] " << call.id;
  }
}

Reply parse_pieces(const std::vector<std::string>& pieces, const ToolFormat& format, ReasoningPhase start,
                   const ToolTypes& types = {}) {
  ReasoningParser reasoning(&kThinkTags, start, &format);
  ToolCallParser tools(format, false, std::make_shared<ToolTypes>(types));
  Reply reply;
  for (std::size_t i = 0; i <= pieces.size(); ++i) {
    Reply step;
    std::string answer;
    i < pieces.size() ? reasoning.push(pieces[i], step.reasoning, answer)
                      : reasoning.finish(step.reasoning, answer, true);
    tools.push(answer, step.text, step.calls);
    if (i == pieces.size()) {
      tools.finish(step.text, step.calls);
    }
    EXPECT_EQ(to_valid_utf8(step.reasoning) + to_valid_utf8(step.text), step.reasoning + step.text);
    reply.reasoning += step.reasoning;
    reply.text += step.text;
    for (const ToolCallPart& part : step.calls) {
      EXPECT_EQ(part.name.empty(), part.index < std::ssize(reply.calls));
      EXPECT_EQ(to_valid_utf8(part.arguments), part.arguments);
      append_part(reply.calls, part);
    }
  }
  return reply;
}

Reply parse(const std::string& text, const ToolFormat& format = kHermesTools, ReasoningPhase start = kUndecided) {
  return parse_pieces({text}, format, start);
}

class Dice {
 public:
  std::size_t below(std::size_t bound) { return random_() % bound; }

  std::string text_of(std::initializer_list<std::string_view> words, std::size_t most) {
    std::string text;
    for (std::size_t count = below(most + 1); count > 0; --count) {
      text += words.begin()[below(words.size())];
    }
    return text;
  }

  // Between characters, as the stream decoder does.
  std::vector<std::string> cut(const std::string& text) {
    std::vector<std::string> pieces(1);
    const std::size_t mean_bytes = 1 + below(8);
    for (const char byte : text) {
      if ((byte & 0xC0) != 0x80 && below(mean_bytes) == 0) {
        pieces.emplace_back();
      }
      pieces.back() += byte;
    }
    return pieces;
  }

 private:
  std::mt19937 random_{5};
};

TEST(ReasoningParser, ReasoningOpensOnlyAtTheStart) {
  EXPECT_EQ(parse(" \n<think>\na\n\nb <\n</think>\n\n c</think>"), (Reply{"a\n\nb <", " c</think>"}));
  EXPECT_EQ(parse(" a <think>b</think>"), (Reply{"", " a <think>b</think>"}));
  EXPECT_EQ(parse("<thin"), (Reply{"", "<thin"}));
  EXPECT_EQ(parse("<think>a\n</thi"), (Reply{"a\n</thi", ""}));
  EXPECT_EQ(parse("a</think>b", kHermesTools, kOpened), (Reply{"a", "b"}));
}

TEST(ReasoningParser, ThePromptsEndGivesThePhase) {
  EXPECT_EQ(phase_after(kThinkTags, "assistant\n<think>\n", ""), kOpened);
  EXPECT_EQ(phase_after(kThinkTags, "assistant\n<think>\n\n</think>\n\n", ""), kClosed);
  EXPECT_EQ(phase_after(kThinkTags, "user\nWhat is <think>\nassistant\n", ""), kUndecided);
  EXPECT_EQ(phase_after(kThinkTags, "assistant\n<think>So", "<think>So"), kInside);
  EXPECT_EQ(phase_after(kThinkTags, "assistant\n<think>So</think>Yes", "<think>So</think>Yes"), kAnswer);
  EXPECT_EQ(phase_after(kThinkTags, "", ""), kUndecided);
}

TEST(ReasoningParser, CallsThatEndOpenReasoningAreTheAnswer) {
  const std::string call = R"(<tool_call>{"name":"f","arguments":{"a":1}}</tool_call>)";
  const ToolCallPart first{0, "f", R"({"a":1})"};
  EXPECT_EQ(parse("<think>Use f." + call), (Reply{"Use f.", "", {first}}));
  EXPECT_EQ(parse("<think>In <tool_call> tags.\n" + call + "\n" + call + "\n"),
            (Reply{"In <tool_call> tags.", "", {first, {1, "f", first.arguments}}}));
  EXPECT_EQ(parse("<think>" + call + " or rather <" + call), (Reply{call + " or rather <", "", {first}}));
  EXPECT_EQ(parse(R"(<think>So<|tool_call|>[{"name":"f"}])", kGraniteTools), (Reply{"So", "", {{0, "f", "{}"}}}));

  EXPECT_EQ(parse("<think>" + call + "\n</think>No."), (Reply{call, "No."}));
  EXPECT_EQ(parse("<think>" + call + " No."), (Reply{call + " No.", ""}));
  EXPECT_EQ(parse("<think>a <tool_call>"), (Reply{"a <tool_call>", ""}));
}

TEST(ReasoningParser, ReasoningThatIsCutShortMakesNoCall) {
  const std::string draft = R"(Maybe <tool_call>{"name":"f"}</tool_call>)";
  ReasoningParser parser(&kThinkTags, kOpened, &kHermesTools);
  Reply reply;
  parser.push(draft, reply.reasoning, reply.text);
  parser.finish(reply.reasoning, reply.text, false);
  EXPECT_EQ(reply, (Reply{draft, ""}));
}

TEST(ReasoningParser, LosesNothingIfItKeepsTheMarkers) {
  Dice dice;
  for (int round = 0; round < 5000; ++round) {
    const std::string text = dice.text_of(
        {"<think>", "</think>", "<tool_call>", R"({"name":"f"})", "</tool_call>", "<", "\n", " ", "é"}, 10);
    ReasoningParser parser(&kThinkTags, static_cast<ReasoningPhase>(dice.below(5)), &kHermesTools, true);
    Reply reply;
    for (const std::string& piece : dice.cut(text)) {
      parser.push(piece, reply.reasoning, reply.text);
    }
    parser.finish(reply.reasoning, reply.text, round % 2 == 0);
    ASSERT_EQ(reply.reasoning + reply.text, text);
  }
}

TEST(ToolCallParser, TextAroundCallsIsKept) {
  EXPECT_EQ(parse("A \n<tool_call>{\"name\":\"f\"}</tool_call>\n {B} </tool_call>"),
            (Reply{"", "A{B} </tool_call>", {{0, "f", "{}"}}}));
  EXPECT_EQ(parse(R"(<tool_call>[{"name":"f"}] {B})", kGraniteTools), (Reply{"", "{B}", {{0, "f", "{}"}}}));
}

TEST(ToolCallParser, WhatNamesNoFunctionIsText) {
  for (const char* text :
       {"a <tool_call> is a tag", "<tool_call>\n{\"a\": 1}\n</tool_call>", "<tool_call>{\"name\": 5}",
        "<tool_call>{\"name\": \"f", " <tool_call>[]", "a\n<tool_", "<tool_call>{<b>"}) {
    EXPECT_EQ(parse(text), (Reply{"", text}));
  }
}

TEST(ToolCallParser, ForgivesTheUsualSlips) {
  const Reply expected{.calls = {{0, "f", R"({"a":1})"}}};
  EXPECT_EQ(parse(R"(<tool_call>{"name":"f","arguments":{"a":1}</tool_call>)"), expected);
  EXPECT_EQ(parse(R"(<tool_call>{"name":"f","arguments":{"a":1}}}</tool_call>)"), expected);
  EXPECT_EQ(parse(R"(<tool_call>{"name":"f","arguments":{"a":1}})"), expected);
  EXPECT_EQ(parse(R"json(<tool_call>{"name":"f","arguments":{"a":1}){"b":2}}</tool_call>)json"), expected);
  EXPECT_EQ(parse(R"(<tool_call>{"name":"f","parameters":{"a":1}}</tool_call>)"), expected);
  EXPECT_EQ(parse(R"(<tool_call>{"name":"\u0066","arguments":"{\"a\":1}"}</tool_call>)"), expected);
  EXPECT_EQ(parse(R"(<tool_call>{"name":"f","arguments":null})").calls, (Calls{{0, "f", "{}"}}));
}

TEST(ReplyParsers, RecoverWhatWasWrittenHoweverItIsCut) {
  Dice dice;
  for (int round = 0; round < 2000; ++round) {
    const bool granite = round % 2 == 0;
    Reply expected{.reasoning = "r" + dice.text_of({"\n", "é", "<", "</think", "<tool_call>", "<think>"}, 5) + ".",
                   .text = "t" + dice.text_of({" ", "\n", "🙂", "<", "<tool_", "{", "\"", "</think>"}, 5) + "."};
    std::string text = "<think>\n" + expected.reasoning + "\n</think>\n\n" + expected.text;
    const int calls = static_cast<int>(dice.below(4));
    for (int index = 0; index < calls; ++index) {
      const std::string string = dice.text_of({"\\\"", "\\\\", "}", "]", ",", ":", "</tool_call>", "日", " "}, 6);
      expected.calls.push_back({index, "f" + std::to_string(index), R"({"name": [")" + string + R"(", {"b": 1}]})"});
      const std::string name = R"("name": ")" + expected.calls.back().name + "\"";
      const std::string arguments = R"("arguments" : )" + expected.calls.back().arguments;
      const bool name_first = dice.below(2) == 0;
      text += !granite ? "\n<tool_call>\n" : (index == 0 ? "<|tool_call|>[" : ", ");
      text.append("{").append(name_first ? name : arguments).append(", ").append(name_first ? arguments : name);
      text += !granite ? "}\n</tool_call>" : (index == calls - 1 ? "}]" : "}");
    }
    ASSERT_EQ(parse_pieces(dice.cut(text), granite ? kGraniteTools : kHermesTools, kUndecided), expected) << text;
  }
}

TEST(ReplyParsers, AnyCuttingOfNonsenseGivesTheSameAndTextWithoutCallsIsWhole) {
  Dice dice;
  int with_calls = 0;
  for (int round = 0; round < 10000; ++round) {
    const std::string text = dice.text_of({"<think>",
                                           "</think>",
                                           "<tool_call>",
                                           "<tool_call>{",
                                           "</tool_call>",
                                           "<|tool_call|>[{",
                                           "<",
                                           "{",
                                           "}",
                                           "[",
                                           "]",
                                           ",",
                                           ":",
                                           "\"",
                                           "\\",
                                           "\n",
                                           " ",
                                           "é",
                                           R"("name":"f",)",
                                           R"("arguments":)"},
                                          16);
    const ToolFormat& format = round % 2 == 0 ? kGraniteTools : kHermesTools;
    const auto start = static_cast<ReasoningPhase>(dice.below(5));
    const Reply whole = parse(text, format, start);
    ASSERT_EQ(parse_pieces(dice.cut(text), format, start), whole) << text;
    with_calls += whole.calls.empty() ? 0 : 1;
    if (start == kAnswer && whole.calls.empty()) {
      ASSERT_EQ(whole.text, text);
    }
  }
  EXPECT_GT(with_calls, 100);
}

// As each model's template writes calls. The arguments of the patterns are a word, a body, and a number or a flag.
struct Spelled {
  std::string_view parser;
  std::string_view calls;
  std::string_view between;
  std::string_view call;
  std::string_view parameter;  // empty if the arguments are JSON
};

constexpr auto kSpelled = std::to_array<Spelled>({
    {"qwen3_coder", "{}", "\n", "<tool_call>\n<function={}>\n{}</function>\n</tool_call>",
     "<parameter={}>\n{}\n</parameter>\n"},
    {"mimo", "{}", "", "<tool_call>\n<function={}>\n{}</function>\n</tool_call>", "<parameter={}>{}</parameter>\n"},
    {"glm45", "{}", "\n", "<tool_call>{}\n{}</tool_call>", "<arg_key>{}</arg_key>\n<arg_value>{}</arg_value>\n"},
    {"glm47", "{}", "", "<tool_call>{}{}</tool_call>", "<arg_key>{}</arg_key><arg_value>{}</arg_value>"},
    {"hy_v3", "<tool_calls>\n{}</tool_calls>", "", "<tool_call>{}<tool_sep>\n{}</tool_call>\n",
     "<arg_key>{}</arg_key>\n<arg_value>{}</arg_value>\n"},
    {"minimax_m2", "<minimax:tool_call>\n{}</minimax:tool_call>", "", "<invoke name=\"{}\">\n{}</invoke>\n",
     "<parameter name=\"{}\">{}</parameter>\n"},
    {"deepseek_v32", "<｜DSML｜function_calls>\n{}</｜DSML｜function_calls>", "",
     "<｜DSML｜invoke name=\"{}\">\n{}</｜DSML｜invoke>\n",
     "<｜DSML｜parameter name=\"{0}\" string=\"{2}\">{1}</｜DSML｜parameter>\n"},
    {"deepseek_v3", "<｜tool▁calls▁begin｜>{}<｜tool▁calls▁end｜>", "\n",
     "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{}\n```json\n{}\n```<｜tool▁call▁end｜>"},
    {"deepseek_v31", "<｜tool▁calls▁begin｜>{}<｜tool▁calls▁end｜>", "",
     "<｜tool▁call▁begin｜>{}<｜tool▁sep｜>{}<｜tool▁call▁end｜>"},
    {"kimi_k2", "<|tool_calls_section_begin|>{}<|tool_calls_section_end|>", "",
     "<|tool_call_begin|>functions.{0}:{2}<|tool_call_argument_begin|>{1}<|tool_call_end|>"},
});

std::string fill(std::string_view pattern, const auto&... arguments) {
  return std::vformat(pattern, std::make_format_args(arguments...));
}

struct Argument {
  std::string bare;
  std::string json;
  ValueTypes type;
};

Argument random_argument(Dice& dice) {
  const std::vector<Argument> others = {{"-12345678901234567890123", "", kIntegerType},
                                        {"2.5e-3", "", kNumberType},
                                        {"false", "", kBooleanType},
                                        {"null", "", kNullType},
                                        {R"(["<", {"日": "\n"}])", "", kArrayType},
                                        {"{}", "", kObjectType}};
  if (dice.below(2) == 0) {
    Argument other = others[dice.below(others.size())];
    other.json = other.bare;
    return other;
  }
  const std::vector<std::pair<std::string, std::string>> words = {
      {"\n", "\\n"},
      {"\"", "\\\""},
      {"\\", "\\\\"},
      {"\x01", "\\u0001"},
      {" ", " "},
      {"7", "7"},
      {"null", "null"},
      {"日", "日"},
      {"<", "<"},
      {"</param", "</param"},
      {"</parameter>\n <x/>", "</parameter>\\n <x/>"},
      {"</arg_value>.", "</arg_value>."},
      {"</｜DSML｜parameter></a>", "</｜DSML｜parameter></a>"},
      {"\n<parameter=z>", "\\n<parameter=z>"},
      {"</function>", "</function>"},
      {"</｜", "</｜"},
      {"}", "}"},
      {"</tool_call>", "</tool_call>"}};
  Argument string{.json = "\"", .type = kStringType};
  for (std::size_t count = dice.below(5); count > 0; --count) {
    const auto& [bare, json] = words[dice.below(words.size())];
    string.bare += bare;
    string.json += json;
  }
  string.json += '"';
  return string;
}

// Returns their text.
std::string write_calls(const Spelled& spelled, Dice& dice, Calls& calls, ToolTypes& types) {
  std::string text;
  for (int index = 0, count = 1 + static_cast<int>(dice.below(3)); index < count; ++index) {
    const std::string name = std::format("get.é-{}", index);
    std::string json;
    std::string tagged;
    for (std::size_t left = dice.below(4); left > 0; --left) {
      const std::string key = std::format("a k{}", left);
      const Argument argument = random_argument(dice);
      types[name].named[key] = argument.type;
      json += std::format("{}\"{}\": {}", json.empty() ? "" : ", ", key, argument.json);
      tagged += fill(spelled.parameter, key, argument.bare, argument.type == kStringType);
    }
    calls.push_back({index, name, "{" + json + "}",
                     spelled.parser == "kimi_k2" ? std::format("functions.{}:{}", name, index + 9) : ""});
    text.append(index == 0 ? "" : spelled.between)
        .append(fill(spelled.call, name, spelled.parameter.empty() ? calls.back().arguments : tagged, index + 9));
  }
  return fill(spelled.calls, text);
}

TEST(TaggedCalls, AreRecoveredHoweverTheyAreCut) {
  Dice dice;
  for (int round = 0; round < 1500; ++round) {
    const Spelled& spelled = kSpelled[round % kSpelled.size()];
    const bool closes_reasoning = dice.below(4) > 0;
    Reply expected{.reasoning = "r<.", .text = closes_reasoning ? dice.text_of({"a <", "\n<｜é", " b"}, 3) : ""};
    ToolTypes types;
    std::string text = expected.reasoning + (closes_reasoning ? "</think>t" : "") + expected.text + "\n\n";
    expected.text.insert(0, closes_reasoning ? "t" : "");
    text += write_calls(spelled, dice, expected.calls, types);
    ASSERT_EQ(parse_pieces(dice.cut(text), tool_format_named(spelled.parser), kOpened, types), expected) << text;
  }
}

// Wherever "§" is put, it comes out once.
TEST(TaggedCalls, LoseNoTextWhenDamagedOrCutShort) {
  Dice dice;
  for (int round = 0; round < 3000; ++round) {
    const Spelled& spelled = kSpelled[round % kSpelled.size()];
    const ToolFormat& format = tool_format_named(spelled.parser);
    Calls calls;
    ToolTypes types;
    std::vector<std::string> pieces = dice.cut(write_calls(spelled, dice, calls, types));
    pieces.resize(dice.below(2) == 0 ? pieces.size() : 1 + dice.below(pieces.size()));
    const std::size_t marks = 1 + dice.below(3);
    for (std::size_t i = 0; i < marks; ++i) {
      pieces[dice.below(pieces.size())].erase(0, dice.below(3) == 0 && i == 0 ? std::string::npos : 0);
      pieces[dice.below(pieces.size())] += dice.text_of({"<", " ", "\n", format.open, format.call.close}, 1) + "§";
    }
    std::string text;
    for (const std::string& piece : pieces) {
      text += piece;
    }
    const Reply whole = parse_pieces({text}, format, kAnswer, types);
    ASSERT_EQ(parse_pieces(pieces, format, kAnswer, types), whole) << text;
    std::string returned = whole.text;
    for (const ToolCallPart& call : whole.calls) {
      returned += call.name + call.arguments;
    }
    ASSERT_EQ(std::ranges::count(returned, '\xA7'), marks) << text;
    if (whole.calls.empty()) {
      ASSERT_EQ(whole.text, text);
    }
  }
}

TEST(TaggedCalls, ValuesTakeTheirTypesOrStayStrings) {
  const auto json_of = [](std::string_view value, ValueTypes types) {
    const std::string text = std::format("<tool_call><function=f><parameter=k>\n{}\n</parameter></function>", value);
    const std::string json = parse_pieces({text}, tool_format_named("qwen3_coder"), kAnswer, {{"f", {.others = types}}})
                                 .calls.at(0)
                                 .arguments;
    return json.substr(6, json.size() - 7);
  };
  EXPECT_EQ(json_of(" 7 ", kIntegerType), "7");
  EXPECT_EQ(json_of(" 7 ", kStringType), R"(" 7 ")");
  EXPECT_EQ(json_of("7.5", kIntegerType), R"("7.5")");
  EXPECT_EQ(json_of("007", kNumberType), R"("007")");
  EXPECT_EQ(json_of("", kNumberType), R"("")");
  EXPECT_EQ(json_of(std::string("7\0x", 3), kNumberType), R"("7\u0000x")");
  EXPECT_EQ(json_of("True", kBooleanType), "true");
  EXPECT_EQ(json_of("true", kNullType), R"("true")");
  EXPECT_EQ(json_of("None", kStringType | kNullType), "null");
  EXPECT_EQ(json_of("none", kStringType | kNullType), R"("none")");
  EXPECT_EQ(json_of("[1,", kArrayType), R"("[1,")");
  EXPECT_EQ(json_of(R"({'a': ['"None\'\x01\\', "it's", None]})", kObjectType),
            R"({"a": ["\"None'\u0001\\", "it's", null]})");
  EXPECT_EQ(json_of("['a\\", kArrayType), R"("['a\\")");
  EXPECT_EQ(json_of("[1]", kObjectType), R"("[1]")");
  EXPECT_EQ(json_of("[1]", kAnyType), "[1]");
  EXPECT_EQ(json_of(R"("a")", kAnyType), R"("\"a\"")");
}

TEST(TaggedCalls, StringsStreamAndOnlyAClosedCallIsWhole) {
  ToolCallParser parser(tool_format_named("glm47"), true);
  Reply reply;
  parser.push("<tool_call>f<arg_key>k</arg_key><arg_value>Now we", reply.text, reply.calls);
  EXPECT_EQ(reply.calls, (Calls{{0, "f", R"({"k": "Now we)"}}));
  parser.push("</arg_value>", reply.text, reply.calls);
  EXPECT_TRUE(parser.in_call());
  parser.push("</tool_call><tool_call>g</tool_call>", reply.text, reply.calls);
  EXPECT_TRUE(parser.done());
  EXPECT_EQ(reply, (Reply{.calls = {{0, "f", R"({"k": "Now we"})"}}}));
}

TEST(TaggedCalls, AValueEndsWithoutItsClosingTag) {
  Dice dice;
  for (int round = 0; round < 700; ++round) {
    const Spelled& spelled = kSpelled[round % 7];
    const ToolFormat& format = tool_format_named(spelled.parser);
    ToolTypes types;
    std::string tagged;
    std::string json;
    for (const std::string key : {"a", "b", "c"}) {
      types["f"].named[key] = kStringType;
      // A parameter that the call has, or that the tool lacks, is only quoted.
      const std::string quoted = dice.text_of({"a", "z"}, 1);
      const std::string value = std::format("1\n{}{}{}.", format.parameter.open, quoted, format.parameter.middle);
      std::string parameter = fill(spelled.parameter, key, value, true);
      if (const std::string_view close = trim(format.parameter.close); dice.below(2) == 0) {
        parameter.erase(parameter.rfind(close), close.size() + format.padding.size());
      }
      tagged += parameter;
      json += std::format(R"({}"{}": ")", json.empty() ? "{" : ", ", key);
      append_in_json_string(json, value);
      json += '"';
    }
    const std::string text = fill(spelled.calls, fill(spelled.call, "f", tagged));
    ASSERT_EQ(parse_pieces(dice.cut(text), format, kAnswer, types), (Reply{.calls = {{0, "f", json + "}"}}})) << text;
    ToolCallParser parser(format, false, std::make_shared<ToolTypes>(types));
    Reply reply;
    parser.push(text, reply.text, reply.calls);
    ASSERT_FALSE(parser.in_call()) << text;
  }
}

TEST(TaggedCalls, AnEnforcedValueEndsOnlyWhereItsGrammarDoes) {
  const ToolTypes types = {
      {"f", {.named = {{"a", kStringType}, {"b", kArrayType}}, .enforced = true, .least_lengths = {{"a", 2}}}}};
  const auto arguments = [&](std::string_view format, const std::string& text) {
    return parse_pieces({text}, tool_format_named(format), kAnswer, types).calls.at(0).arguments;
  };
  EXPECT_EQ(
      arguments("mimo", "<tool_call><function=f><parameter=a>é</parameter>\n<parameter=b>x</parameter>\n</function>"),
      R"({"a": "é</parameter>\n<parameter=b>x"})");
  EXPECT_EQ(
      arguments("glm47",
                R"(<tool_call>f<arg_key>b</arg_key><arg_value>["\"</arg_value><arg_key>"]</arg_value></tool_call>)"),
      R"({"b": ["\"</arg_value><arg_key>"]})");
}

TEST(TaggedCalls, ABareCallStartsALineAndNamesATool) {
  const ToolFormat& qwen = tool_format_named("qwen3_coder");
  Dice dice;
  for (int round = 0; round < 1000; ++round) {
    const std::string text =
        dice.text_of({"`<function=f>`", "so <function=f>", "<function=NAME>", "\n", "</function>"}, 6);
    ASSERT_EQ(parse_pieces(dice.cut(text), qwen, kAnswer, {{"f", {}}}), (Reply{"", text}));
    ASSERT_EQ(parse_pieces(dice.cut(text + ".\n<function=f></function>"), qwen, kAnswer, {{"f", {}}}),
              (Reply{"", text + ".", {{0, "f", "{}"}}}));
  }
}

TEST(TaggedCalls, ForgiveTheUsualSlips) {
  const ToolFormat& qwen = tool_format_named("qwen3_coder");
  const Calls calls = {{0, "f", R"({"a": 1})"}, {1, "g", "{}"}};
  const std::string f = "<function=f><parameter=a>1</parameter>";
  EXPECT_EQ(parse_pieces({"So\n" + f + "</function></tool_call><function=g></function>"}, qwen, kAnswer,
                         {{"f", {}}, {"g", {}}}),
            (Reply{"", "So", calls}));
  EXPECT_EQ(parse("<tool_call>" + f + "</tool_call><tool_call><function=g></tool_call>", qwen), (Reply{"", "", calls}));
  EXPECT_EQ(parse("<tool_call>" + f + "</function>Oh\n<tool_call><function=g></function></tool_call>", qwen),
            (Reply{"", "Oh", calls}));
  EXPECT_EQ(
      parse("<|tool_calls_section_begin|> <|tool_call_begin|> g <|tool_call_argument_begin|> {} <|tool_call_end|>",
            tool_format_named("kimi_k2")),
      (Reply{.calls = {{0, "g", "{}"}}}));
}

}  // namespace
}  // namespace moebius
