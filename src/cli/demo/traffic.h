// The demo's clients: one long chat, a burst of short ones in the middle of it, and a watcher of /layout.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "engine/engine.h"

namespace moebius {

inline constexpr int kDemoBurstChats = 11;

// The best form that the model takes.
enum class PromptForm : std::uint8_t { kChat, kText, kTokenIds };

struct DemoReply {
  struct Token {
    std::string text;
    Layout layout = Layout::kTp;
  };
  std::string question;
  std::vector<Token> tokens;
  bool cut_short = false;
};

// Calls `watch` with what GET /layout says, often, until the last reply has ended. Returns the long reply first.
std::vector<DemoReply> run_demo_traffic(int port, PromptForm form,
                                        const std::function<void(const EngineStatus&)>& watch);

}  // namespace moebius
