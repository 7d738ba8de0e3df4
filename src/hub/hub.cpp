#include "hub/hub.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <format>
#include <optional>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/files.h"
#include "hub/cache.h"
#include "hub/client.h"
#include "model/weight_files.h"

namespace moebius {
namespace {

namespace fs = std::filesystem;

// Needed wherever the repository has them.
constexpr std::array kOptionalFiles{"generation_config.json",
                                    "adapter_config.json",
                                    "hf_quant_config.json",
                                    "quantize_config.json",
                                    "quant_config.json",
                                    "tokenizer.json",
                                    "tiktoken.model",
                                    "tokenizer_config.json",
                                    "special_tokens_map.json",
                                    "added_tokens.json",
                                    "chat_template.jinja",
                                    "chat_template.json",
                                    "processor_config.json",
                                    "additional_chat_templates/default.jinja",
                                    "additional_chat_templates/tool_use.jinja"};

// `name` or `owner/name`, by the hub's rules.
bool is_model_id(const std::string& model) {
  const auto allowed = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '-' || letter == '_' || letter == '.' || letter == '/';
  };
  return leads_down(model) && std::ranges::all_of(model, allowed) && std::ranges::count(model, '/') <= 1 &&
         !model.starts_with('.') && model.find("..") == std::string::npos && model.find("--") == std::string::npos;
}

bool is_wrong(HubSnapshot::State state) {
  return state == HubSnapshot::State::kSpoiled || state == HubSnapshot::State::kStray;
}

struct Flaw {
  std::string name;
  HubSnapshot::State state;
};

// What keeps a snapshot from use.
struct Survey {
  explicit Survey(const HubSnapshot& surveyed) : snapshot(surveyed) {}

  void need(const std::string& name) {
    if (!need_if_there(name)) {
      flaws.push_back({name, HubSnapshot::State::kAbsent});
    }
  }

  bool need_if_there(const std::string& name) {
    const HubSnapshot::State state = snapshot.inspect(name);
    if (state == HubSnapshot::State::kAbsent) {
      absent.push_back(name);
    } else if (state != HubSnapshot::State::kTrue) {
      flaws.push_back({name, state});
    }
    return state != HubSnapshot::State::kAbsent && state != HubSnapshot::State::kStray;
  }

  void need_small_files() {
    need("config.json");
    for (const char* name : kOptionalFiles) {
      need_if_there(name);
    }
  }

  // As in transformers, the single file comes before an index. Only a true index can name the shards.
  void need_weights() {
    const std::size_t known = flaws.size();
    if (need_if_there(kWeightsFile)) {
      return;
    }
    if (!need_if_there(kWeightsIndex)) {
      need(kWeightsFile);
    } else if (flaws.size() == known) {
      for (const std::string& name : read_shard_names(snapshot.folder())) {
        need(name);
      }
    }
  }

  const HubSnapshot& snapshot;
  std::vector<Flaw> flaws;
  std::vector<std::string> absent;
};

// Why the snapshot cannot be used as it is, if so.
std::optional<std::string> first_flaw(const std::optional<HubSnapshot>& snapshot, ModelFiles files) {
  if (!snapshot) {
    return "it has not been downloaded";
  }
  Survey survey(*snapshot);
  try {
    survey.need_small_files();
    if (files == ModelFiles::kWithWeights && survey.flaws.empty()) {
      survey.need_weights();
    }
  } catch (const Error& error) {
    return error.what();  // a later commit may be better
  }
  if (survey.flaws.empty()) {
    return std::nullopt;
  }
  const auto& [name, state] = survey.flaws.front();
  return name + (is_wrong(state) ? " is not the file that the hub listed" : " is missing");
}

void mend(const HubClient& hub, const Survey& survey, std::string_view job, const Progress& progress) {
  std::vector<HubFile> files;
  for (const auto& [name, state] : survey.flaws) {
    if (state == HubSnapshot::State::kAbsent) {
      throw Error(std::format("{} has no {}: choose a model in transformers' format, with safetensors weights",
                              hub.model, name));
    }
    if (is_wrong(state)) {
      survey.snapshot.keep_aside(name);
    }
    if (state == HubSnapshot::State::kStray) {
      continue;
    }
    if (std::optional<HubFile> file = survey.snapshot.prepare(name)) {
      files.push_back(std::move(*file));
    }
  }
  hub.download(survey.snapshot, files, job, hub.settings.shows_progress ? progress : Progress());
  for (const std::string& name : survey.absent) {
    survey.snapshot.mark_absent(name);
  }
}

void complete(const HubClient& hub, HubSnapshot& snapshot, ModelFiles files, const Progress& progress,
              const ModelCheck& check_model) {
  if (!snapshot.is_listed()) {
    snapshot.take_listing(hub.listing(snapshot.commit()));
  }
  Survey small(snapshot);
  small.need_small_files();
  if (snapshot.lists(kWeightsIndex) && !snapshot.lists(kWeightsFile)) {
    small.need(kWeightsIndex);
  }
  mend(hub, small, "Downloading configuration", progress);
  if (files == ModelFiles::kWithWeights) {
    Survey weights(snapshot);
    weights.need_weights();
    if (check_model && !weights.flaws.empty()) {
      check_model(snapshot.folder(), ModelFiles::kWithoutWeights);
    }
    mend(hub, weights, "Downloading weights", progress);
  }
}

// `cached` learns the hub's listing if it is of the latest commit.
fs::path update(const HubClient& hub, std::optional<HubSnapshot>& cached, ModelFiles files, const Progress& progress,
                const ModelCheck& check_model) {
  const std::string commit = hub.commit();
  if (cached && cached->commit() == commit) {
    complete(hub, *cached, files, progress, check_model);
    return cached->folder();
  }
  HubSnapshot latest(hub.settings, hub.model, commit);
  complete(hub, latest, files, progress, check_model);
  // The ref is how offline use finds the weights, so it leaves them only for others that can run.
  const bool replaces_weights = !first_flaw(cached, ModelFiles::kWithWeights);
  if (replaces_weights && files == ModelFiles::kWithWeights && check_model) {
    check_model(latest.folder(), files);
  }
  if (!replaces_weights || files == ModelFiles::kWithWeights) {
    latest.point_ref_here(hub.settings.revision);
  }
  return latest.folder();
}

}  // namespace

fs::path resolve_model(const std::string& model, ModelFiles files, const Progress& progress,
                       const HubSettings& settings, const ModelCheck& check_model) {
  std::error_code unreadable;
  if (fs::is_directory(model, unreadable)) {
    if (settings.revision != HubSettings().revision) {
      throw Error("--revision applies to a model on the hub, and " + model + " is a folder");
    }
    return model;
  }
  if (!leads_down(settings.revision)) {
    throw Error("--revision must be a branch, a tag or a commit, not '" + settings.revision + "'");
  }
  if (!is_model_id(model) || fs::exists(model, unreadable)) {
    throw Error("'" + model + "' is neither a folder nor a Hugging Face id such as Qwen/Qwen3-30B-A3B");
  }
  std::optional<HubSnapshot> cached = HubSnapshot::find(settings, model);
  const std::optional<std::string> flaw = first_flaw(cached, files);
  if (settings.offline) {
    if (flaw) {
      throw Error(std::format(
          "{} is not a folder, and is not whole in {} ({}): unset HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE to "
          "download it",
          with_revision(model, settings), settings.cache.string(), *flaw));
    }
    return cached->folder();
  }
  std::string failure;
  try {
    return update({.settings = settings, .model = model, .can_do_without = !flaw}, cached, files, progress,
                  check_model);
  } catch (const UnknownRevision&) {
    throw;
  } catch (const Error& error) {
    failure = error.what();
  } catch (const fs::filesystem_error& error) {
    failure = std::format("cannot write {}: {}. Set HF_HOME to a folder that you may write to", error.path1().string(),
                          error.code().message());
  }
  if (flaw || first_flaw(cached, files)) {
    throw Error(failure);
  }
  spdlog::warn("using the cached copy of {}, at commit {}: {}", model, cached->commit(), failure);
  return cached->folder();
}

}  // namespace moebius
