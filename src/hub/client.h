// Asks the hub about one model, and downloads its files. Every call throws Error with a cause and a remedy.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "base/error.h"
#include "base/progress.h"
#include "hub/cache.h"
#include "hub/settings.h"

namespace moebius {

// The hub has the model but not the revision, so a cached copy is no answer either.
class UnknownRevision : public Error {
 public:
  using Error::Error;
};

std::string with_revision(const std::string& model, const HubSettings& settings);

struct HubClient {
  [[nodiscard]] std::string commit() const;
  [[nodiscard]] std::string listing(const std::string& commit) const;

  // Several at once. The first failure stops the rest, which keep what they have for the next time.
  void download(const HubSnapshot& snapshot, std::span<const HubFile> files, std::string_view job,
                const Progress& progress) const;

  const HubSettings& settings;
  const std::string& model;
  bool can_do_without;  // then a hub that fails the first question is not asked again
};

}  // namespace moebius
