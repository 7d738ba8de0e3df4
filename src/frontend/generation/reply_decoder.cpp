#include "frontend/generation/reply_decoder.h"

#include <algorithm>
#include <iterator>
#include <utility>

namespace moebius {
namespace {

StopStrings stop_strings_of(const TextOptions& options, const ReasoningFormat& format, bool with_markers) {
  const std::vector<std::string_view> markers = format.markers();
  std::vector<std::string> stops;
  std::ranges::copy_if(options.stops, std::back_inserter(stops), [&](const std::string& stop) {
    const auto is_in_stop = [&](std::string_view marker) { return stop.find(marker) != std::string::npos; };
    return std::ranges::any_of(markers, is_in_stop) == with_markers;
  });
  return StopStrings(std::move(stops), options.show_stop);
}

}  // namespace

ReplyDecoder::ReplyDecoder(const ServedModel& model, const TextOptions& options, bool guided)
    : stops_(options.stops, options.show_stop),
      reasoning_(model.syntax.reasoning, options.raw ? ReasoningPhase::kAnswer : options.reasoning, options.calls,
                 !options.separate_reasoning),
      show_stop_(options.show_stop),
      separate_reasoning_(options.separate_reasoning),
      min_tokens_(options.min_tokens) {
  const ReplySyntax parsed{options.reasoning == ReasoningPhase::kAnswer ? nullptr : model.syntax.reasoning,
                           options.calls};
  if (parsed.reasoning != nullptr && !options.raw) {
    marker_stops_ = stop_strings_of(options, *parsed.reasoning, true);
    stops_ = stop_strings_of(options, *parsed.reasoning, false);
  }
  if (model.reasons_in_content && !separate_reasoning_ && reasoning_.is_reasoning()) {
    opening_ = model.syntax.reasoning->open;
  }
  if (options.exact_answer) {
    reasoning_.keep_answer_exact();
  }
  if (model.tokenizer) {
    stream_.emplace(*model.tokenizer, options.special, (guided ? model.syntax : parsed).markers());
  }
  if (options.calls != nullptr) {
    calls_.emplace(*options.calls, options.only_one_call, options.types);
  }
}

Piece ReplyDecoder::decode(Output output) {
  Piece piece{.output = std::move(output)};
  if (!stream_) {
    return piece;
  }
  std::optional<Finish>& finish = piece.output.finish;
  const bool by_the_model = finish == Finish::kStop;
  tokens_ += piece.output.token ? 1 : 0;
  const std::string text = cut_at_stop(marker_stops_, take_text(piece), piece);
  piece.text = cut_at_stop(stops_, take_answer(text, by_the_model, piece), piece);
  if (calls_) {
    calls_->push(std::exchange(piece.text, {}), piece.text, piece.calls);
    piece.in_call = calls_->in_call();
    if (calls_->done()) {
      finish = Finish::kStop;
    } else if (finish) {
      calls_->finish(piece.text, piece.calls);
    }
  }
  if (!separate_reasoning_) {
    piece.text.insert(0, std::exchange(piece.reasoning, {})).insert(0, std::exchange(opening_, {}));
  }
  return piece;
}

std::string ReplyDecoder::take_text(Piece& piece) {
  const std::optional<Finish>& finish = piece.output.finish;
  std::string text;
  // A stop token counts as generated, but is no part of the text.
  if (piece.output.token && (finish != Finish::kStop || show_stop_)) {
    text = stream_->push(piece.output.token->token);
    piece.bytes = stream_->shown_bytes(piece.output.token->token);
  }
  if (finish) {
    text += stream_->finish();
  }
  return text;
}

std::string ReplyDecoder::take_answer(std::string_view text, bool by_the_model, Piece& piece) {
  const bool was_reasoning = reasoning_.is_reasoning();
  const bool was_undecided = reasoning_.phase() == ReasoningPhase::kUndecided;
  const bool was_in_header = reasoning_.in_header();
  std::string answer;
  reasoning_.push(text, piece.reasoning, answer);
  piece.is_markup = !text.empty() && answer.empty() && (was_in_header || reasoning_.phase() == ReasoningPhase::kClosed);
  const bool opened = was_undecided && (reasoning_.is_reasoning() || reasoning_.phase() == ReasoningPhase::kClosed ||
                                        !piece.reasoning.empty());
  if (piece.output.finish) {
    reasoning_.finish(piece.reasoning, answer, by_the_model);
  }
  // Reasoning comes first, so it has all the tokens up to its last.
  const bool is_calls = reasoning_.is_reasoning() && (reasoning_.holds_calls() || !answer.empty());
  if ((was_reasoning || opened) && !is_calls) {
    piece.reasoning_tokens = tokens_ - std::exchange(reasoning_tokens_, tokens_);
  }
  return answer;
}

std::string ReplyDecoder::cut_at_stop(StopStrings& stops, std::string_view text, Piece& piece) const {
  std::string ready = stops.push(text, tokens_ > min_tokens_);
  if (stops.stopped()) {
    piece.stop = stops.met();
    piece.output.finish = Finish::kStop;
  } else if (piece.output.finish) {
    ready += stops.finish();
  }
  return ready;
}

}  // namespace moebius
