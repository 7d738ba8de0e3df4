#include "text/hub.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <cctype>
#include <fstream>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>

#include "base/error.h"
#include "text/bridge/hub.h"
#include "text/files.h"

namespace moebius {
namespace {

namespace fs = std::filesystem;

// Fetched wherever the repository has them. The index is among them because it names the weights.
constexpr std::string_view kSmallFiles =
    "config.json\ngeneration_config.json\nmodel.safetensors.index.json\ntokenizer.json\ntokenizer_config.json\n"
    "special_tokens_map.json\nchat_template.jinja\nadditional_chat_templates/tool_use.jinja\n";

constexpr std::string_view kMainBranch = "main";

// Model ids and revisions become parts of paths and URLs.
bool is_plain_path(const std::string& name) {
  const auto allowed = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '-' || letter == '_' || letter == '.' || letter == '/';
  };
  return !name.empty() && std::ranges::all_of(name, allowed) && name.find_first_of("./") != 0 && !name.ends_with('/') &&
         name.find("..") == std::string::npos;
}

// `name` or `owner/name`, by the hub's rules.
bool is_model_id(const std::string& model) { return is_plain_path(model) && std::ranges::count(model, '/') <= 1; }

std::string with_revision(const std::string& model, const HubSettings& settings) {
  return settings.revision == kMainBranch ? model : model + " at --revision " + settings.revision;
}

std::set<std::string> weight_files(const fs::path& folder) {
  const nlohmann::json index = text_files::read_json_object(folder / "model.safetensors.index.json");
  std::set<std::string> names;
  for (const nlohmann::json& shard : index.value("weight_map", nlohmann::json::object())) {
    if (shard.is_string()) {
      names.insert(shard.get<std::string>());
    }
  }
  return names.empty() ? std::set<std::string>{"model.safetensors"} : names;
}

std::optional<std::string> first_missing_file(const fs::path& folder, ModelFiles files) {
  std::set<std::string> needed = files == ModelFiles::kWithWeights ? weight_files(folder) : std::set<std::string>{};
  needed.insert("config.json");
  const auto missing =
      std::ranges::find_if(needed, [&](const std::string& name) { return !fs::exists(folder / name); });
  return missing == needed.end() ? std::nullopt : std::optional(*missing);
}

// The revision as last seen, if all the files needed are there.
std::optional<fs::path> find_cached(std::string model, ModelFiles files, const HubSettings& settings) {
  if (const std::size_t slash = model.find('/'); slash != std::string::npos) {
    model.replace(slash, 1, "--");
  }
  const fs::path repository = settings.cache / ("models--" + model);
  std::string commit = settings.revision;  // a hash has no file in refs
  std::ifstream(repository / "refs" / settings.revision) >> commit;
  const fs::path folder = repository / "snapshots" / commit;
  return first_missing_file(folder, files) ? std::nullopt : std::optional(folder);
}

// Passes on a thousandth of the job at a time, and its end only once the files are in place.
struct ProgressRelay {
  static void update(void* context, std::uint64_t done_bytes, std::uint64_t total_bytes) noexcept {
    auto& relay = *static_cast<ProgressRelay*>(context);
    relay.total_bytes = total_bytes;
    if (relay.progress && done_bytes >= relay.next_bytes && done_bytes < total_bytes) {
      relay.next_bytes = done_bytes + ceil_div(total_bytes, 1000);
      relay.progress(relay.job, done_bytes, total_bytes);
    }
  }

  void finish() const {
    if (progress && total_bytes > 0) {
      progress(job, total_bytes, total_bytes);
    }
  }

  const Progress& progress;
  std::string_view job;
  std::uint64_t next_bytes = 0;
  std::uint64_t total_bytes = 0;
};

std::string explain_failure(const std::string& model, const HubSettings& settings, int http_status,
                            const std::string& reason) {
  const std::string page = settings.endpoint + "/" + model;
  if (reason.find("GatedRepo") != std::string::npos) {
    return model + " is gated: ask for access at " + page + ", then set HF_TOKEN to that account's token";
  }
  // The hub answers a stranger with 401 for a model that does not exist, so as not to reveal private ones.
  if (http_status == 401 || http_status == 403 || http_status == 404) {
    return with_revision(model, settings) + " is neither a folder nor a model that " + settings.endpoint +
           " lets you see (HTTP " + std::to_string(http_status) +
           "): check the name and, if the model is private, HF_TOKEN";
  }
  return "cannot download " + model + ": " + reason + ". Check the network and the room in " + settings.cache.string() +
         ", or give a folder";
}

fs::path download(const std::string& model, std::string_view patterns, ProgressRelay relay,
                  const HubSettings& settings) {
  const bridge::Download request{.endpoint = bridge::bytes(settings.endpoint),
                                 .token = bridge::bytes(settings.token),
                                 .cache = bridge::bytes(settings.cache.native()),
                                 .model = bridge::bytes(model),
                                 .revision = bridge::bytes(settings.revision),
                                 .patterns = bridge::bytes(patterns),
                                 .context = &relay,
                                 .progress = ProgressRelay::update};
  std::uint16_t http_status = 0;
  std::string answer;
  if (!bridge::moebius_hub_download(&request, &http_status, bridge::reply_into(answer))) {
    throw Error(explain_failure(model, settings, http_status, answer));
  }
  relay.finish();
  return answer;
}

fs::path download_model(const std::string& model, ModelFiles files, const Progress& progress,
                        const HubSettings& settings, const ModelCheck& check_model) {
  std::string patterns(kSmallFiles);
  fs::path folder = download(model, patterns, {progress, "Downloading configuration"}, settings);
  if (files == ModelFiles::kWithWeights && first_missing_file(folder, files)) {
    if (check_model) {
      check_model(folder);
    }
    // The small files stay in the list, so that the folder is whole even if the branch has just moved.
    for (const std::string& name : weight_files(folder)) {
      patterns += name + "\n";
    }
    folder = download(model, patterns, {progress, "Downloading weights"}, settings);
  }
  if (const auto missing = first_missing_file(folder, files)) {
    throw Error(model + " has no " + *missing + ": choose a model in transformers' format, with safetensors weights");
  }
  return folder;
}

}  // namespace

fs::path resolve_model(const std::string& model, ModelFiles files, const Progress& progress,
                       const HubSettings& settings, const ModelCheck& check_model) {
  std::error_code unreadable;
  if (fs::is_directory(model, unreadable)) {
    if (settings.revision != kMainBranch) {
      throw Error("--revision applies to a model on the hub, and " + model + " is a folder");
    }
    return model;
  }
  if (!is_plain_path(settings.revision)) {
    throw Error("--revision must be a branch, a tag or a commit, not '" + settings.revision + "'");
  }
  if (!is_model_id(model) || fs::exists(model, unreadable)) {
    throw Error("'" + model + "' is neither a folder nor a Hugging Face id such as Qwen/Qwen3-30B-A3B");
  }
  const std::optional<fs::path> cached = find_cached(model, files, settings);
  if (settings.offline) {
    if (!cached) {
      throw Error(with_revision(model, settings) + " is not a folder, and is missing or incomplete in " +
                  settings.cache.string() + ": unset HF_HUB_OFFLINE to download it");
    }
    return *cached;
  }
  try {
    return download_model(model, files, progress, settings, check_model);
  } catch (const Error& error) {
    if (!cached) {
      throw;
    }
    spdlog::warn("cannot check {} for updates; using the cached copy", model);
    spdlog::debug("{}", error.what());
    return *cached;
  }
}

}  // namespace moebius
