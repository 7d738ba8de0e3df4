#include "text/tool_format.h"

#include "text/marker_scanner.h"

namespace moebius {
namespace {

constexpr auto kToolFormats = std::to_array<ToolFormat>({
    {.names = {"openai", "gpt-oss"},
     .signs = {"<|channel|>", "<|message|>"},
     .open = "<|channel|>commentary to=functions.",
     .body = CallBody::kJsonArguments,
     .call = {"", " <|constrain|>json<|message|>", ""},
     .in_header = true,
     .end_tokens = {"<|return|>", "<|call|>"}},
    {.names = {"granite"},
     .signs = {"<|tool_call|>"},
     .open = "<|tool_call|>",
     .other_open = "<tool_call>",
     .lead = "[",
     .separator = ", ",
     .tail = "]",
     .body = CallBody::kJsonCall,
     .call = {R"({"name": )", R"(, "arguments": )", "}"}},
    {.names = {"kimi_k2"},
     .signs = {"<|tool_calls_section_begin|>"},
     .open = "<|tool_calls_section_begin|>",
     .close = "<|tool_calls_section_end|>",
     .body = CallBody::kJsonArguments,
     .call = {"<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"},
     .id_prefix = "functions.",
     .end_tokens = {"<|im_end|>"}},
    {.names = {"deepseek_v32", "deepseekv32"},
     .signs = {"｜DSML｜", "function_calls>"},
     .open = "<｜DSML｜function_calls>",
     .lead = "\n",
     .close = "</｜DSML｜function_calls>",
     .call = {"<｜DSML｜invoke name=\"", "\">\n", "</｜DSML｜invoke>\n"},
     .parameter = {"<｜DSML｜parameter name=\"", R"(" string="true">)", "</｜DSML｜parameter>\n"},
     .json_middle = R"(" string="false">)",
     .inner_token = "｜DSML｜"},
    {.names = {"deepseek_v3", "deepseekv3"},
     .signs = {"<｜tool▁calls▁begin｜>", "```json"},
     .open = "<｜tool▁calls▁begin｜>",
     .separator = "\n",
     .close = "<｜tool▁calls▁end｜>",
     .body = CallBody::kJsonArguments,
     .call = {"<｜tool▁call▁begin｜>function<｜tool▁sep｜>", "\n```json\n", "\n```<｜tool▁call▁end｜>"}},
    {.names = {"deepseek_v31", "deepseekv31"},
     .signs = {"<｜tool▁calls▁begin｜>"},
     .open = "<｜tool▁calls▁begin｜>",
     .close = "<｜tool▁calls▁end｜>",
     .body = CallBody::kJsonArguments,
     .call = {"<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"}},
    {.names = {"minimax_m2", "minimax-m2"},
     .signs = {"<minimax:tool_call>"},
     .open = "<minimax:tool_call>",
     .lead = "\n",
     .close = "</minimax:tool_call>",
     .call = {"<invoke name=\"", "\">\n", "</invoke>\n"},
     .parameter = {"<parameter name=\"", "\">", "</parameter>\n"}},
    {.names = {"hy_v3", "hunyuan"},
     .signs = {"<tool_sep", ":opensource"},
     .open = "<tool_calls:opensource>",
     .lead = "\n",
     .close = "</tool_calls:opensource>",
     .call = {"<tool_call:opensource>", "<tool_sep:opensource>\n", "</tool_call:opensource>\n"},
     .parameter = {"<arg_key:opensource>", "</arg_key:opensource>\n<arg_value:opensource>",
                   "</arg_value:opensource>\n"}},
    {.names = {"hy_v3", "hunyuan"},
     .signs = {"<tool_sep>", "<arg_key>"},
     .open = "<tool_calls>",
     .lead = "\n",
     .close = "</tool_calls>",
     .call = {"<tool_call>", "<tool_sep>\n", "</tool_call>\n"},
     .parameter = {"<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n"}},
    {.names = {"glm47"},
     .signs = {"<tool_call>", "</arg_key><arg_value>"},
     .open = "<tool_call>",
     .close = "</tool_call>",
     .between_blocks = "",
     .parameter = {"<arg_key>", "</arg_key><arg_value>", "</arg_value>"},
     .end_tokens = {"<|user|>", "<|observation|>"}},
    {.names = {"glm45", "glm"},
     .signs = {"<tool_call>", "<arg_key>"},
     .open = "<tool_call>",
     .close = "</tool_call>",
     .between_blocks = "\n",
     .call = {"", "\n", ""},
     .parameter = {"<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n"},
     .end_tokens = {"<|user|>", "<|observation|>"}},
    {.names = {"mimo"},
     .signs = {"<tool_call>", "<parameter=example_parameter_1>value_1"},
     .open = "<tool_call>",
     .lead = "\n",
     .close = "</tool_call>",
     .between_blocks = "",
     .call = {"<function=", ">\n", "</function>\n"},
     .parameter = {"<parameter=", ">", "</parameter>\n"}},
    {.names = {"qwen3_coder", "qwen3_xml"},
     .signs = {"<tool_call>", "<function="},
     .open = "<tool_call>",
     .other_open = "<function=",
     .lead = "\n",
     .close = "</tool_call>",
     .between_blocks = "\n",
     .call = {"<function=", ">\n", "</function>\n"},
     .parameter = {"<parameter=", ">", "</parameter>\n"},
     .padding = "\n"},
    {.names = {"hermes", "qwen", "qwen25"},
     .signs = {"<tool_call>"},
     .open = "<tool_call>",
     .lead = "\n",
     .tail = "\n",
     .close = "</tool_call>",
     .between_blocks = "\n",
     .body = CallBody::kJsonCall,
     .call = {R"({"name": )", R"(, "arguments": )", "}"}},
});

}  // namespace

bool CallElement::ends_word(char byte) const { return byte == '<' || byte == '\n' || trim(middle).starts_with(byte); }

std::string_view ToolFormat::parameter_gap() const { return parameter.close.substr(trim(parameter.close).size()); }

std::string ToolFormat::implied_by(std::string_view marker) const {
  return is_bare(marker) ? std::string(lead).append(marker) : std::string();
}

std::vector<std::string_view> ToolFormat::markers() const {
  std::vector<std::string_view> markers = tags_in(
      {open, other_open, close, call.open, call.middle, call.close, parameter.open, parameter.middle, parameter.close});
  if (!inner_token.empty()) {
    markers.push_back(inner_token);
  }
  return markers;
}

std::span<const ToolFormat> tool_formats() { return kToolFormats; }

}  // namespace moebius
