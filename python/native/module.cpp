// moebius._core, whose types are in ../moebius/_core.pyi. Calls that can take long release the GIL, and every wait has
// a timeout, so that the package's Python can attend to Ctrl-C.
#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <chrono>

#include "base/error.h"
#include "batch.h"
#include "launch/keywords.h"
#include "request.h"
#include "session.h"
#include "text/stream_decoder.h"
#include "unlocked.h"
#include "update.h"

namespace moebius::python {
namespace {

namespace nb = nanobind;
using WithoutGil = nb::call_guard<Unlocked>;

class Pending {
 public:
  explicit Pending(Outcome outcome) : outcome_(std::move(outcome)) {}

  [[nodiscard]] bool wait(double seconds) const {
    if (outcome_.wait_for(std::chrono::duration<double>(seconds)) != std::future_status::ready) {
      return false;
    }
    outcome_.get();
    return true;
  }

 private:
  Outcome outcome_;
};

Pending set_layout(const Session& session, std::string_view word) {
  if (word != "tp" && word != "ep" && word != "auto") {
    throw Error("the layout must be 'tp', 'ep' or 'auto', not '" + std::string(word) + "'");
  }
  const auto layout = word == "auto" ? std::nullopt : std::optional(word == "tp" ? Layout::kTp : Layout::kEp);
  return Pending(session.ask([&](Engine& engine, DoneCallback done) { engine.set_layout(layout, std::move(done)); }));
}

Pending sleep(const Session& session, bool keep_weights) {
  return Pending(session.ask([&](Engine& engine, DoneCallback done) {
    engine.release_memory({.weights = true, .kv_cache = true}, keep_weights, std::move(done));
  }));
}

Pending wake(const Session& session, bool weights, bool kv_cache) {
  return Pending(session.ask(
      [&](Engine& engine, DoneCallback done) { engine.restore_memory({weights, kv_cache}, std::move(done)); }));
}

nb::dict status_of(const Session& session) {
  const EngineStatus status = [&] {
    const Unlocked unlocked;
    return session.use([](const Loaded& loaded) { return loaded.engine->status(); });
  }();
  nb::dict fields;
  fields["layout"] = name(status.layout, status.rolling);
  fields["pinned"] = status.pinned;
  fields["switches"] = status.switches;
  fields["running"] = status.running;
  fields["waiting"] = status.waiting;
  fields["steps"] = status.steps;
  fields["prompt_tokens"] = status.prompt_tokens;
  fields["cached_prompt_tokens"] = status.cached_prompt_tokens;
  fields["generated_tokens"] = status.generated_tokens;
  fields["preemptions"] = status.preemptions;
  fields["kv_pages_used"] = status.kv_pages_used;
  fields["kv_pages_cached"] = status.kv_pages_cached;
  fields["kv_pages_total"] = status.kv_pages_total;
  fields["weight_version"] = *status.weight_version;
  fields["sleeping"] = status.released.weights || status.released.kv_cache;
  fields["hindrance"] = status.failure ? "it has failed: " + *status.failure : status.unavailable_reason;
  return fields;
}

void bind_session(nb::module_& core) {
  nb::class_<Pending>(core, "Pending").def("wait", &Pending::wait, WithoutGil());

  nb::class_<Session>(core, "Session")
      .def("__init__",
           [](Session* self, std::string model, const std::vector<Keyword>& keywords) {
             new (self) Session(read_keywords(std::move(model), keywords));
           })
      .def("loading", [](const Session& self) { return Pending(self.loading()); })
      .def("close", &Session::close, WithoutGil())
      .def("status", status_of)
      .def("routed_experts_shape",
           [](const Session& self) {
             return self.use([](const Loaded& loaded) {
               return std::pair(loaded.model.spec.own_layers(), loaded.model.spec.experts_per_token);
             });
           })
      .def("set_layout", set_layout, WithoutGil())
      .def("sleep", sleep, WithoutGil())
      .def("wake", wake, WithoutGil())
      .def("flush_prefix_cache", [](const Session& self) { return Pending(self.ask(&Engine::flush_prefix_cache)); });
}

void bind_update(nb::module_& core) {
  nb::class_<Update>(core, "Update")
      .def(nb::init<const Session&, std::optional<std::string>, std::size_t>(), nb::arg("session"),
           nb::arg("version").none(), nb::arg("staging_bytes"), nb::keep_alive<1, 2>())
      .def("borrow", &Update::borrow, nb::arg("name"), nb::arg("tensor").none())
      .def("stage", &Update::stage, nb::arg("name"), nb::arg("tensor").none())
      .def("has_cards", &Update::has_cards)
      .def("open_folder", &Update::open_folder)
      .def("seal", &Update::seal)
      .def("begin", &Update::begin)
      .def("has_begun", &Update::has_begun)
      .def("write", &Update::write)
      .def("wait", &Update::wait)
      .def("close", &Update::close);
}

void add_to_batch(Batch& batch, nb::handle prompt, std::string json, const nb::dict& params) {
  const PromptRequest request = read_request(prompt, std::move(json), params);
  const Unlocked unlocked;
  batch.add(request);
}

void bind_batch(nb::module_& core) {
  nb::class_<TokenLogprobs>(core, "TokenLogprobs")
      .def_ro("ids", &TokenLogprobs::ids)
      .def_ro("logprobs", &TokenLogprobs::logprobs)
      .def_ro("top", &TokenLogprobs::top)
      .def_ro("named", &TokenLogprobs::named)
      .def_ro("kept", &TokenLogprobs::kept);

  nb::class_<Sample>(core, "Sample")
      .def_ro("tokens", &Sample::tokens)
      .def_ro("text", &Sample::text)
      .def_ro("weight_version", &Sample::weight_version)
      .def_ro("cached_tokens", &Sample::cached_tokens)
      .def_prop_ro("stopped", [](const Sample& self) { return self.finish == Finish::kStop; })
      .def_prop_ro("routed_experts", [](const Sample& self) {
        return nb::bytearray(self.routed_experts.data(), self.routed_experts.size() * sizeof(ExpertId));
      });

  nb::class_<Reply>(core, "Reply")
      .def_ro("prompt", &Reply::prompt)
      .def_ro("prompt_logprobs", &Reply::prompt_logprobs)
      .def_ro("samples", &Reply::samples);

  nb::class_<Batch>(core, "Batch")
      .def(nb::init<const Session&>(), nb::keep_alive<1, 2>())
      .def("add", add_to_batch, nb::arg("prompt").none(), nb::arg("json"), nb::arg("params"))
      .def("start", &Batch::start, WithoutGil())
      .def("wait", &Batch::wait, WithoutGil())
      .def("cancel", &Batch::cancel, WithoutGil())
      .def("take", &Batch::take);
}

void translate_error(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    PyErr_SetString(PyExc_ValueError, to_valid_utf8(with_keywords(error.what())).c_str());
  }
}

}  // namespace

NB_MODULE(_core, core) {
  nb::set_leak_warnings(false);  // Python frees no object that a daemon thread holds
  nb::register_exception_translator(translate_error);
  core.attr("version") = MOEBIUS_VERSION;
  core.def("describe_build", describe_build);
  bind_session(core);
  bind_update(core);
  bind_batch(core);
}

}  // namespace moebius::python
