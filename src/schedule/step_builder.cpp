#include "schedule/step_builder.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <utility>

#include "base/error.h"

namespace moebius {
namespace {

// A step in mid-switch obeys both budgets.
int token_budget(const Capacity& capacity, int tp_layers, Layout layout) {
  const int budget = layout == Layout::kTp ? capacity.tp_step_tokens : capacity.ep_step_tokens;
  return has_layer_in(layout, tp_layers, capacity.layers) ? budget : std::numeric_limits<int>::max();
}

}  // namespace

StepBuilder::StepBuilder(const Capacity& capacity, int tp_layers, std::size_t expected_segments)
    : tp_tokens_left_(token_budget(capacity, tp_layers, Layout::kTp)) {
  plan.tp_layers = tp_layers;
  plan.segments.reserve(expected_segments);
  plan.logits_rows.reserve(expected_segments);
  scored.reserve(expected_segments);
  std::fill_n(ep_tokens_left_.begin(), capacity.ranks, token_budget(capacity, tp_layers, Layout::kEp));
  logits_rows_left_.fill(capacity.logits_rows_per_rank);
  processor_words_left_.fill(capacity.processor_words_per_rank);
}

int StepBuilder::rows_allowed(const Sequence& sequence, int owner, int position) const {
  int ready = sequence.ready_rows();
  if (sequence.has_processors() && ready >= sequence.prompt_tokens) {
    const std::optional<LogitsProcessors> processors = sequence.next_processors();
    ready -= processors && !sequence.awaits_turn && processors->words() <= processor_words_left_[owner] ? 0 : 1;
  }
  // Every row from `scored` on wants its logits.
  return std::min(ready, sequence.scored + logits_rows_left_[owner]) - position;
}

bool StepBuilder::is_full() const { return tp_tokens_left_ == 0 || std::ranges::max(ep_tokens_left_) == 0; }

void StepBuilder::add(Sequence& sequence, int rows, bool awaits_routed_experts) {
  check(rows > 0 && rows <= rows_that_fit(sequence), "Within budget: a segment fits its step");
  const int position = sequence.cached;
  const int end = position + rows;
  const auto index = static_cast<int>(plan.segments.size());

  Segment& segment = plan.segments.emplace_back(sequence.slot, sequence.owner, position, rows);
  if (end <= static_cast<int>(sequence.tokens.size())) {
    segment.first_token = static_cast<int>(plan.tokens.size());
    plan.tokens.insert(plan.tokens.end(), sequence.tokens.begin() + position, sequence.tokens.begin() + end);
  } else {
    check(rows == 1 && position == sequence.scored, "Unseen token: only a decode reads the token last sampled");
  }

  if (end < std::ssize(sequence.tokens)) {
    segment.next_token = sequence.tokens[end];
  }

  for (; sequence.scored < end; ++sequence.scored) {
    LogitsRow& logits_row =
        plan.logits_rows.emplace_back(index, sequence.scored - position, std::nullopt, sequence.sampling);
    if (sequence.scored + 1 < sequence.prompt_tokens) {
      logits_row.given = sequence.tokens[sequence.scored + 1];
    } else if (sequence.has_processors()) {
      add_processors(sequence, logits_row.processors);
    }
    has_wishes_ = has_wishes_ || sequence.wishes;
    scored.push_back(&sequence);
    --logits_rows_left_[sequence.owner];
  }
  if (sequence.routed_experts && awaits_routed_experts) {
    sequence.routed_experts->add_planned(position, rows, rows_, awaited_routed_experts);
  }
  rows_ += rows;
  sequence.cached = end;
  set_aside(sequence.owner, rows);
}

int StepBuilder::drafts_that_fit(int index) const {
  const int owner = plan.segments[index].owner;
  const int words = plan.logits_rows[index].processors.words();
  const int rows = std::min(tokens_left(owner), logits_rows_left_[owner]);
  return words == 0 ? rows : std::min(rows, processor_words_left_[owner] / words);
}

void StepBuilder::add_drafts(int index, int count) {
  Sequence& sequence = *scored[index];
  Segment& segment = plan.segments[index];
  for (LogitsRow logits_row = plan.logits_rows[index]; segment.drafts < count; ++segment.length) {
    logits_row.offset = ++segment.drafts;
    plan.logits_rows.push_back(logits_row);
    scored.push_back(&sequence);
    processor_words_left_[sequence.owner] -= logits_row.processors.words();
  }
  logits_rows_left_[sequence.owner] -= count;
  set_aside(sequence.owner, count);
  sequence.cached += count;
  sequence.scored += count;
  sequence.unsure_rows += count;
}

// A prompt's logprobs are always the model's own.
void StepBuilder::add_listings() {
  for (int row = 0; has_wishes_ && row < std::ssize(scored); ++row) {
    const ListWishes* wishes = scored[row]->wishes.get();
    const bool is_sampled = !plan.logits_rows[row].given;
    if (wishes != nullptr && (is_sampled || !wishes->named.empty())) {
      plan.listings.push_back({.row = row,
                               .first_named = static_cast<int>(plan.named_tokens.size()),
                               .named = static_cast<int>(wishes->named.size()),
                               .filtered = is_sampled && wishes->filtered,
                               .kept = is_sampled ? wishes->kept : KeptTokens::kNone});
      plan.named_tokens.insert(plan.named_tokens.end(), wishes->named.begin(), wishes->named.end());
    }
  }
}

void StepBuilder::add_processors(Sequence& sequence, LogitsProcessors& processors) {
  processors = *sequence.next_processors();
  processors.first_word = static_cast<int>(plan.processor_words.size());
  processor_words_left_[sequence.owner] -= processors.words();
  if (sequence.awaits_mask()) {
    sequence.is_late = true;
    late_rows.push_back({static_cast<int>(plan.logits_rows.size()) - 1, processors.first_word, processors.mask_words});
    plan.processor_words.resize(processors.first_word + processors.mask_words);
  } else if (const std::optional<TokenMask> mask = sequence.take_mask()) {
    plan.processor_words.insert(plan.processor_words.end(), mask->begin(), mask->end());
  }
  if (processors.tokens > 0) {
    plan.processor_words.resize(processors.first_word + processors.words());
    const std::span list = sequence.processors->list();
    std::memcpy(&plan.processor_words[processors.first_word + processors.mask_words], list.data(), list.size_bytes());
  }
}

}  // namespace moebius
