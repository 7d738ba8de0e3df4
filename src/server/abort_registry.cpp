#include "server/abort_registry.h"

#include <utility>

namespace moebius {

AbortRegistry::Ticket::Ticket(AbortRegistry& registry, Sender sender)
    : registry_(registry), sender_(std::move(sender)) {
  const std::scoped_lock lock(registry_.mutex_);
  registry_.unsubmitted_.insert(this);
}

AbortRegistry::Ticket::~Ticket() {
  const std::scoped_lock lock(registry_.mutex_);
  registry_.unsubmitted_.erase(this);
  registry_.submitted_.erase(this);
}

void AbortRegistry::Ticket::submitted(Engine& engine, std::vector<Name> names, std::vector<RequestId> ids) {
  const std::scoped_lock lock(registry_.mutex_);
  registry_.submitted_.insert(registry_.unsubmitted_.extract(this));
  names_ = std::move(names);
  ids_ = std::move(ids);
  for (const auto& abort : std::exchange(missed_, {})) {
    cancel_request(engine, *abort);
    cancel_part(engine, *abort);
  }
  if (missed_all_) {
    for (const RequestId id : ids_) {
      engine.cancel(id);
    }
  }
}

bool AbortRegistry::Ticket::yields_to(const Abort& abort) const {
  // An abort without a credential gets this far only if there is no API key, or control is open.
  if (abort.sender.credential == Credential::kNone) {
    return sender_.credential != Credential::kAdminKey;
  }
  return abort.sender.credential == Credential::kAdminKey || abort.sender.key == sender_.key;
}

void AbortRegistry::Ticket::cancel_request(Engine& engine, Abort& abort) const {
  for (std::size_t choice = 0; choice < ids_.size(); ++choice) {
    if (yields_to(abort) && names_[choice].request == abort.name) {
      abort.names_a_request = true;
      engine.cancel(ids_[choice]);
    }
  }
}

void AbortRegistry::Ticket::cancel_part(Engine& engine, const Abort& abort) const {
  if (abort.names_a_request || !yields_to(abort)) {
    return;
  }
  for (std::size_t choice = 0; choice < ids_.size(); ++choice) {
    const auto& [request, suffix] = names_[choice];
    if (abort.name.starts_with(request) && (suffix + '_').starts_with(abort.name.substr(request.size()) + '_')) {
      engine.cancel(ids_[choice]);
    }
  }
}

void AbortRegistry::abort(Engine& engine, std::string name, Sender sender) {
  const auto abort = std::make_shared<Abort>(std::move(name), std::move(sender));
  const std::scoped_lock lock(mutex_);
  for (Ticket* ticket : unsubmitted_) {
    ticket->missed_.push_back(abort);
  }
  for (const Ticket* ticket : submitted_) {
    ticket->cancel_request(engine, *abort);
  }
  for (const Ticket* ticket : submitted_) {
    ticket->cancel_part(engine, *abort);
  }
}

void AbortRegistry::abort_unsubmitted() {
  const std::scoped_lock lock(mutex_);
  for (Ticket* ticket : unsubmitted_) {
    ticket->missed_all_ = true;
  }
}

int AbortRegistry::unsubmitted() const {
  const std::scoped_lock lock(mutex_);
  return static_cast<int>(unsubmitted_.size());
}

}  // namespace moebius
