#include "frontend/model/update_checkpoint.h"

#include "base/error.h"
#include "base/files.h"
#include "frontend/json/request_fields.h"
#include "model/architecture.h"

namespace moebius {

std::shared_ptr<const Checkpoint> open_update(const std::filesystem::path& folder, const ServedModel& model) {
  if (std::error_code unreadable; !std::filesystem::is_directory(folder, unreadable)) {
    throw Error("`" + excerpt(folder.native()) + "` is not a folder on the engine's machine");
  }
  if (is_present(folder / "config.json")) {
    require_same_architecture(read_model_spec(folder, {.hf_overrides = model.hf_overrides, .uses_weights = true}),
                              model.spec);
  } else {
    require_evident_dialect(model.spec);
  }
  auto checkpoint = std::make_shared<const Checkpoint>(folder, model.spec);
  checkpoint->screen_values();
  return checkpoint;
}

}  // namespace moebius
