#include "text/reasoning_format.h"

#include "text/marker_scanner.h"

namespace moebius {
namespace {

constexpr auto kReasoningFormats = std::to_array<ReasoningFormat>({
    {.names = {"openai_gptoss", "gpt-oss"},
     .signs = {"<|channel|>", "<|message|>"},
     .open = "<|channel|>",
     .close = "<|end|>",
     .header = MessageHeader{.start = "<|start|>assistant",
                             .recipient = " to=",
                             .functions = "functions.",
                             .type = "<|constrain|>",
                             .end = "<|message|>",
                             .reasoning_channel = "analysis",
                             .calls_channel = "commentary",
                             .answer_channel = "final"}},
    {.names = {"hy_v3", "hunyuan"},
     .signs = {"</think", ":opensource"},
     .open = "<think:opensource>",
     .close = "</think:opensource>"},
    // Elsewhere these names differ in whether the reply begins inside its reasoning. Here the prompt tells.
    {.names = {"qwen3", "qwen3-thinking", "deepseek_r1", "deepseek-r1", "deepseek_v3", "deepseek-v3", "glm45",
               "minimax_m2", "minimax", "kimi_k2", "hy_v3", "hunyuan", "mimo"},
     .signs = {"<think>"},
     .open = "<think>",
     .close = "</think>"},
    // A template may name only the end, to cut the reasoning out of earlier turns.
    {.signs = {"</think>"}, .open = "<think>", .close = "</think>"},
});

}  // namespace

std::vector<std::string_view> ReasoningFormat::markers() const {
  return header ? tags_in({open, close, header->start, header->type, header->end}) : tags_in({open, close});
}

std::span<const ReasoningFormat> reasoning_formats() { return kReasoningFormats; }

}  // namespace moebius
