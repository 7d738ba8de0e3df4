#include "cli/demo/view.h"

#include <spdlog/fmt/fmt.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <iostream>

#include "launch/progress_display.h"

namespace moebius {
namespace {

constexpr std::string_view kBold = "1";
constexpr std::string_view kDim = "2";
constexpr std::string_view kWarning = "33";
constexpr std::string_view kMark = "1;33";
constexpr std::string_view kEraseRow = "\r\033[K";
constexpr double kRowEverySeconds = 4.0;
constexpr std::size_t kWrapAfterColumn = 66;

std::string_view style_of(Layout layout) { return layout == Layout::kTp ? "36" : "35"; }
std::string_view label_of(Layout layout) { return layout == Layout::kTp ? "TP" : "EP"; }
int load_of(const EngineStatus& status) { return status.running + status.waiting; }

std::string counted(std::uint64_t count, std::string_view one, std::string_view many) {
  return fmt::format("{} {}", count, count == 1 ? one : many);
}

std::string repeated(std::string_view text, int times) {
  std::string all;
  for (int i = 0; i < times; ++i) {
    all += text;
  }
  return all;
}

int switches_in(const DemoReply& reply) {
  int switches = 0;
  for (std::size_t i = 1; i < reply.tokens.size(); ++i) {
    switches += reply.tokens[i].layout == reply.tokens[i - 1].layout ? 0 : 1;
  }
  return switches;
}

// Indents `text`, and breaks it at a space once the line is full. A model's control characters are not the terminal's.
std::string flow(std::string_view text, std::size_t& column) {
  std::string flowed;
  for (const char letter : text) {
    if (letter == '\n' || (letter == ' ' && column > kWrapAfterColumn)) {
      flowed += '\n';
      column = 0;
    } else if (static_cast<unsigned char>(letter) >= ' ' && (letter != ' ' || column > 0)) {
      flowed.append(column == 0 ? "  " : "").push_back(letter);
      ++column;
    }
  }
  return flowed;
}

}  // namespace

DemoView::DemoView(const PolicyOptions& policy)
    : policy_(policy),
      terminal_(isatty(STDOUT_FILENO) != 0),
      colour_(terminal_ && std::getenv("NO_COLOR") == nullptr) {}

void DemoView::show_title() const {
  std::cout << paint(kBold, "Moebius: one model, two layouts, switched while requests decode") << "\n\n  "
            << paint(style_of(Layout::kTp), "TP") << "  tensor parallel: every rank has a slice of every expert\n  "
            << paint(style_of(Layout::kEp), "EP")
            << "  expert parallel: every rank has whole experts and its own requests\n\n"
            << std::flush;
}

void DemoView::show_notice(std::string_view text) const { std::cout << paint(kWarning, text) << "\n\n" << std::flush; }

void DemoView::show_plan(std::string_view model, std::string_view hardware) {
  std::cout << fmt::format(
                   "\n  Model    {}\n  Ranks    {}\n  Traffic  one long chat, joined by a burst of {} short ones\n"
                   "  Policy   EP above {} requests, TP below {}: small enough for a laptop\n"
                   "           (a server finds its own by timing both layouts)\n\n",
                   model, hardware, kDemoBurstChats, *policy_.high, *policy_.low)
            << paint(kDim, "     time  layout  requests                      tokens") << '\n'
            << std::flush;
  start_ = Clock::now();
}

void DemoView::show_status(const EngineStatus& status) {
  std::string out(terminal_ ? kEraseRow : "");
  const bool switched = status.switches != shown_.switches && status.last_switch;
  if (switched) {
    const SwitchReport& report = *status.last_switch;
    out += fmt::format("  {} {}\n{:>19}moved {} of experts and {} of KV ({})\n",
                       paint(kMark, fmt::format(" switch  {} → {}", label_of(report.from), label_of(report.to))),
                       fmt::format("in {:.0f} ms: {}", report.total_seconds * 1e3, report.reason), "",
                       format_bytes(report.cost.weight_bytes), format_bytes(report.cost.kv_bytes),
                       counted(report.requests, "request", "requests"));
  }
  if (switched || load_of(status) != load_of(shown_) || seconds() > shown_seconds_ + kRowEverySeconds) {
    out += row(status) + "\n";
    shown_ = status;
    shown_seconds_ = seconds();
  } else if (terminal_) {
    out += row(status);
  }
  std::cout << out << std::flush;
}

void DemoView::show_replies(std::span<const DemoReply> replies) const {
  std::size_t tokens = 0;
  for (const DemoReply& reply : replies) {
    tokens += reply.tokens.size();
  }
  std::cout << (terminal_ ? kEraseRow : "")
            << fmt::format("\n{} replies, {} tokens and {} in {:.1f} s.\n\n", replies.size(), tokens,
                           counted(shown_.switches, "switch", "switches"), seconds());

  const DemoReply& best = *std::ranges::max_element(replies, {}, switches_in);
  const int switches = switches_in(best);
  const std::string heading = switches == 0 ? "No reply met a switch this time. The long one:"
                                            : "A reply that lived through " + counted(switches, "switch:", "switches:");
  std::cout << paint(kBold, heading) << "\n\n  " << paint(kDim, "> " + best.question) << "\n\n"
            << marked_text(best) << "\n\nTo serve a model yourself: " << paint(kBold, "moebius serve MODEL") << '\n'
            << std::flush;
}

std::string DemoView::paint(std::string_view style, std::string_view text) const {
  return colour_ ? fmt::format("\033[{}m{}\033[0m", style, text) : std::string(text);
}

std::string DemoView::row(const EngineStatus& status) const {
  const std::string_view style = style_of(status.layout);
  const int load = load_of(status);
  return fmt::format("  {:5.1f} s  {}      {}{} {:2}   {:6}", seconds(), paint(style, label_of(status.layout)),
                     paint(style, repeated("█ ", load)), paint(kDim, repeated("· ", kDemoBurstChats + 1 - load)), load,
                     status.generated_tokens);
}

std::string DemoView::marked_text(const DemoReply& reply) const {
  std::string out;
  std::size_t column = 0;
  for (std::size_t i = 0; i < reply.tokens.size(); ++i) {
    const DemoReply::Token& token = reply.tokens[i];
    if (i > 0 && token.layout != reply.tokens[i - 1].layout) {
      const std::string mark = fmt::format("[{}→{}]", label_of(other(token.layout)), label_of(token.layout));
      out += flow(token.text.starts_with(' ') ? " " : "", column);
      out += paint(kMark, flow(mark, column));
    }
    out += paint(style_of(token.layout), flow(token.text, column));
  }
  return reply.cut_short ? out + flow(" …", column) : out;
}

}  // namespace moebius
