#include "server/update_checkpoint.h"

#include "base/error.h"
#include "model/mathematics.h"
#include "server/request_fields.h"
#include "text/files.h"

namespace moebius {

std::shared_ptr<const Checkpoint> open_update(const std::filesystem::path& folder, const ServedModel& model) {
  if (std::error_code unreadable; !std::filesystem::is_directory(folder, unreadable)) {
    throw Error("`" + excerpt(folder.native()) + "` is not a folder on the engine's machine");
  }
  if (const std::filesystem::path config = folder / "config.json"; std::filesystem::is_regular_file(config)) {
    require_same_mathematics(parse_model_spec(text_files::read_text(config), model.hf_overrides), model.spec);
  }
  auto checkpoint = std::make_shared<const Checkpoint>(folder, model.spec);
  checkpoint->screen_values();
  return checkpoint;
}

}  // namespace moebius
