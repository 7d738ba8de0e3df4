#include "frontend/translation/block_format.h"

#include <format>
#include <utility>

#include "base/random.h"

namespace moebius {
namespace {

void append_entries(std::string& entries, std::string_view more) {
  entries.append(entries.empty() || more.empty() ? "" : ",").append(more);
}

}  // namespace

BlockFormat::BlockFormat(const ServedModel& model, const ParsedChat& chat, std::string_view call_prefix)
    : call_prefix_(call_prefix),
      call_seed_(chat.reply.id),
      hides_reasoning_(chat.reply.hide_reasoning),
      totals_{.prompt_tokens = chat.prompt.size()} {
  if (chat.reply.logprobs) {
    logprobs_.emplace(model.tokenizer, chat.reply.tokens_as_ids, chat.reply.top_logprobs);
  }
}

std::string BlockFormat::whole(std::span<const std::vector<Piece>> choices) {
  for (const Piece& piece : choices.front()) {
    take(piece, nullptr);
  }
  return whole_reply();
}

void BlockFormat::append_events(int /*choice*/, const Piece& piece, std::string& events) { take(piece, &events); }

void BlockFormat::take(const Piece& piece, std::string* events) {
  totals_.cached_tokens += piece.output.cached_tokens;
  totals_.tokens += piece.output.token ? 1 : 0;
  totals_.reasoning_tokens += piece.reasoning_tokens;
  if (events != nullptr && !std::exchange(has_started_, true)) {
    append_start(*events);
  }

  held_reasoning_.text += hides_reasoning_ ? "" : piece.reasoning;
  held_answer_.text += piece.text;
  keep_logprobs(piece);
  for (const ToolCallPart& part : piece.calls) {
    if (!part.name.empty()) {
      release_text(events);
      held_answer_ = {};
      const std::string id = std::format("{}{:016x}", call_prefix_, mix_seed(call_seed_, part.index));
      open({.kind = BlockKind::kCall, .name = part.name, .call_id = part.id.empty() ? id : part.id}, events);
    }
    extend(BlockKind::kCall, {part.arguments}, events);
  }

  // A closed block cannot be opened again, and more arguments may follow text that stands between a call's tags.
  const std::optional<Finish> finish = piece.output.finish;
  const bool follows_call = !blocks_.empty() && blocks_.back().kind == BlockKind::kCall;
  if (finish && follows_call) {
    blocks_.back().cut_short = piece.in_call;
  }
  if (finish || !follows_call) {
    release_text(events);
  }
  if (finish) {
    totals_.finish = finish;
    totals_.stop = piece.stop;
  }
  if (finish && !blocks_.empty()) {
    Block& last = blocks_.back();
    last.cut_short = last.kind == BlockKind::kCall ? last.cut_short : finish != Finish::kStop;
    if (events != nullptr) {
      append_closing(last, *events);
    }
  }
}

// A token's text may be held back, so its entry waits for the answer's next text, unless it proves to be something
// else.
void BlockFormat::keep_logprobs(const Piece& piece) {
  const bool is_other = piece.reasoning_tokens > 0 || piece.is_markup || !piece.calls.empty() || piece.in_call;
  if (is_other && held_answer_.text.empty()) {
    held_answer_.logprobs.clear();
  } else if (logprobs_ && !piece.bytes.empty() && (!is_other || !piece.text.empty())) {
    std::string entry;
    JsonWriter json(entry);
    logprobs_->write_chat_entry(json, piece);
    append_entries(held_answer_.logprobs, entry);
  }
}

void BlockFormat::release_text(std::string* events) {
  extend(BlockKind::kReasoning, std::exchange(held_reasoning_, {}), events);
  if (!held_answer_.text.empty()) {
    extend(BlockKind::kText, std::exchange(held_answer_, {}), events);
  }
}

void BlockFormat::open(Block block, std::string* events) {
  if (events != nullptr && !blocks_.empty()) {
    append_closing(blocks_.back(), *events);
  }
  block.index = blocks_.size();
  blocks_.push_back(std::move(block));
  if (events != nullptr) {
    append_opening(blocks_.back(), *events);
  }
}

void BlockFormat::extend(BlockKind kind, const BlockText& delta, std::string* events) {
  if (delta.text.empty()) {
    return;
  }
  if (blocks_.empty() || blocks_.back().kind != kind) {
    open({.kind = kind}, events);
  }
  Block& block = blocks_.back();
  block.content.text += delta.text;
  append_entries(block.content.logprobs, delta.logprobs);
  if (events != nullptr) {
    append_delta(block, delta, *events);
  }
}

}  // namespace moebius
