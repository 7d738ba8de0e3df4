// Knows every generation from its first byte on, so that an abort also finds those that the engine has not yet seen.
#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <unordered_set>
#include <vector>

#include "engine/engine.h"
#include "server/access.h"

namespace moebius {

struct Sender {
  Credential credential = Credential::kNone;
  std::string key;  // any text, if there is no credential
};

// Any thread may call it or its tickets.
class AbortRegistry {
  struct Abort {
    std::string name;
    Sender sender;
    bool names_a_request = false;  // as far as is known
  };

 public:
  // A choice's id, as its reply shows it, is the two joined.
  struct Name {
    std::string request;
    std::string suffix;
  };

  // One HTTP request's entry, for as long as it lives.
  class Ticket {
   public:
    Ticket(AbortRegistry& registry, Sender sender);
    Ticket(const Ticket&) = delete;
    Ticket& operator=(const Ticket&) = delete;
    ~Ticket();

    // Call once, with a name and an id for each choice. It cancels those that were aborted on their way here.
    void submitted(Engine& engine, std::vector<Name> names, std::vector<RequestId> ids);

   private:
    friend class AbortRegistry;
    [[nodiscard]] bool yields_to(const Abort& abort) const;
    void cancel_request(Engine& engine, Abort& abort) const;
    void cancel_part(Engine& engine, const Abort& abort) const;

    AbortRegistry& registry_;
    const Sender sender_;
    std::vector<Name> names_;
    std::vector<RequestId> ids_;
    std::vector<std::shared_ptr<Abort>> missed_;
    bool missed_all_ = false;
  };

  // Ends the requests of that name. If there is none, it may name one prompt or sample of a request, as "job_1" does.
  // An API key ends only what was sent with it, and only the admin key ends what was sent with that.
  void abort(Engine& engine, std::string name, Sender sender);
  // Call it just before telling the engine to end all the requests that it has.
  void abort_unsubmitted();
  // Requests that are still being received, tokenized or compiled.
  [[nodiscard]] int unsubmitted() const;

 private:
  mutable std::mutex mutex_;
  std::unordered_set<Ticket*> unsubmitted_;
  std::unordered_set<Ticket*> submitted_;
};

}  // namespace moebius
