#include "cli/demo/traffic.h"

#include <array>
#include <chrono>
#include <future>
#include <nlohmann/json.hpp>
#include <semaphore>

#include "base/error.h"
#include "cli/demo/loopback_client.h"

namespace moebius {
namespace {

using nlohmann::json;

struct Chat {
  std::string_view question;
  int max_tokens;
};

constexpr Chat kLongChat{"Tell a long story about a lighthouse keeper who finds a door under the sea.", 160};
constexpr std::size_t kTokensBeforeBurst = 24;
constexpr std::array<Chat, kDemoBurstChats> kBurst = {{
    {"Why is the sky blue?", 16},
    {"What is a Moebius strip?", 18},
    {"How do bees make honey?", 20},
    {"Explain recursion.", 22},
    {"Describe the rings of Saturn.", 24},
    {"How does bread rise?", 26},
    {"What causes the tides?", 29},
    {"Who was Ada Lovelace?", 32},
    {"How do I brew good coffee?", 36},
    {"Write a poem about autumn.", 44},
    {"Plan a weekend in Lisbon.", 56},
}};
constexpr auto kWatchEvery = std::chrono::milliseconds(100);

// A rolling switch counts for the layout that it began in.
Layout layout_named(const json& word, Layout before = Layout::kTp) {
  return word == "switching" ? before : word == "ep" ? Layout::kEp : Layout::kTp;
}

EngineStatus fetch_status(LoopbackClient& client) {
  const json reply = json::parse(client.get("/layout"));
  EngineStatus status{.running = reply["running"],
                      .waiting = reply["waiting"],
                      .generated_tokens = reply["generated_tokens"],
                      .switches = reply["switches"]};
  if (const json& last = reply["last_switch"]; !last.is_null()) {
    status.last_switch = SwitchReport{.from = layout_named(last["from"]),
                                      .to = layout_named(last["to"]),
                                      .reason = last["reason"],
                                      .requests = last["requests"],
                                      .total_seconds = last["total_seconds"],
                                      .cost = {.weight_bytes = last["weight_bytes"], .kv_bytes = last["kv_bytes"]}};
    status.layout = status.last_switch->to;
  }
  return status;
}

json request_for(const Chat& chat, PromptForm form) {
  json request{{"stream", true}, {"max_tokens", chat.max_tokens}, {"return_layout", true}, {"temperature", 0}};
  if (form == PromptForm::kChat) {
    // Without a system message some templates supply a long one, and the burst would be all prefill.
    request["messages"] = {{{"role", "system"}, {"content", "Be helpful."}},
                           {{"role", "user"}, {"content", chat.question}}};
  } else if (form == PromptForm::kText) {
    request.update({{"prompt", chat.question}, {"ignore_eos", true}});
  } else {
    request["prompt"] = std::vector<TokenId>(chat.question.begin(), chat.question.end());
    request.update({{"ignore_eos", true}, {"return_token_ids", true}, {"temperature", 1}, {"seed", chat.max_tokens}});
  }
  return request;
}

void add_chunk(DemoReply& reply, const json& chunk, PromptForm form) {
  if (chunk.contains("error")) {
    throw Error(chunk["error"]["message"].get<std::string>());
  }
  const json& choice = chunk["choices"][0];
  reply.cut_short = choice["finish_reason"] == "length";
  reply.tokens.push_back(
      {.text = form == PromptForm::kChat   ? choice["delta"]["content"].get<std::string>()
               : form == PromptForm::kText ? choice["text"].get<std::string>()
                                           : " " + choice["token_ids"][0].dump(),
       .layout = layout_named(choice["layouts"][0], reply.tokens.empty() ? Layout::kTp : reply.tokens.back().layout)});
}

DemoReply converse(LoopbackClient& client, const Chat& chat, PromptForm form,
                   const std::function<void(const DemoReply&)>& on_token) {
  DemoReply reply{.question = std::string(chat.question)};
  client.post_for_events(form == PromptForm::kChat ? "/v1/chat/completions" : "/v1/completions",
                         request_for(chat, form).dump(), [&](std::string_view event) {
                           if (event != "[DONE]") {
                             add_chunk(reply, json::parse(event), form);
                             on_token(reply);
                           }
                         });
  return reply;
}

// A thread for each chat. They connect beforehand, so that the burst arrives together even on a fast GPU.
std::vector<DemoReply> run_chats(int port, PromptForm form, const std::function<void()>& on_token) {
  std::vector<std::future<DemoReply>> burst;
  std::optional<std::promise<void>> hold(std::in_place);  // released by destroying it, so also by an exception
  const std::shared_future<void> released = hold->get_future();
  burst.reserve(std::size(kBurst));
  for (const Chat& chat : kBurst) {
    burst.push_back(std::async(std::launch::async, [&chat, port, form, released] {
      LoopbackClient client(port);
      released.wait();
      return converse(client, chat, form, [](const DemoReply&) {});
    }));
  }

  LoopbackClient client(port);
  std::vector<DemoReply> replies{converse(client, kLongChat, form, [&](const DemoReply& so_far) {
    if (so_far.tokens.size() == kTokensBeforeBurst) {
      hold.reset();
    }
    on_token();
  })};
  hold.reset();
  for (std::future<DemoReply>& reply : burst) {
    replies.push_back(reply.get());
  }
  return replies;
}

}  // namespace

std::vector<DemoReply> run_demo_traffic(int port, PromptForm form,
                                        const std::function<void(const EngineStatus&)>& watch) {
  // A look after each of the long reply's tokens keeps up with the steps, however fast they are.
  std::counting_semaphore<> news(0);
  auto chats = std::async(std::launch::async, [&] { return run_chats(port, form, [&news] { news.release(); }); });
  LoopbackClient client(port);
  while (chats.wait_for(std::chrono::seconds(0)) != std::future_status::ready) {
    std::ignore = news.try_acquire_for(kWatchEvery);
    watch(fetch_status(client));
  }
  watch(fetch_status(client));
  return chats.get();
}

}  // namespace moebius
