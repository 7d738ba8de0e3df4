#include "server/admin/trainer_info.h"

#include "frontend/json/json_writer.h"
#include "text/stream_decoder.h"

namespace moebius {
namespace {

// The paths stay those of the start: trainers delete the folders that they update from.
void write_identity(JsonWriter& json, const Service& service) {
  const std::string folder = to_valid_utf8(service.model.folder.string());
  json.key("model_path").string(folder).key("tokenizer_path").string(folder);
  json.key("served_model_name").string(service.model.name);
  json.key("weight_version").string(*service.engine->status().weight_version);
}

// What TRL reads of it. TRL would refuse a server with any `quantization`, though one in FP8 takes its weights.
void write_vllm_config(JsonWriter& json, const Service& service) {
  json.begin_object().key("weight_transfer_config").raw(R"({"backend":"nccl"})").key("lora_config").null();
  json.key("parallel_config")
      .begin_object()
      .key("data_parallel_size")
      .number(1)
      .key("pipeline_parallel_size")
      .number(1);
  json.key("tensor_parallel_size").number(service.engine->cards()).end_object();
  json.key("model_config").begin_object().key("dtype").string("torch.bfloat16").key("quantization").null();
  json.key("max_model_len").number(service.engine->capacity().max_request_tokens);
  json.key("logprobs_mode").string(name(service.model.logprobs_mode));
  json.key("return_sampling_mask").boolean(service.model.returns_sampling_mask);
  json.end_object().end_object();
}

}  // namespace

// Trainers count GPUs by these sizes, so they do not follow the layout.
std::string server_info_json(const Service& service, bool with_vllm_config) {
  const Capacity& capacity = service.engine->capacity();
  std::string out;
  JsonWriter json(out);
  write_identity(json.begin_object(), service);
  if (with_vllm_config) {
    write_vllm_config(json.key("vllm_config"), service);
  }
  json.key("version").string(MOEBIUS_VERSION).key("disaggregation_mode").string("null");
  json.key("tp_size").number(capacity.ranks).key("ep_size").number(capacity.runs(Layout::kEp) ? capacity.ranks : 1);
  json.key("dp_size").number(1).key("pp_size").number(1).key("nnodes").number(service.nodes).key("node_rank").number(0);
  json.key("context_length").number(capacity.max_request_tokens).key("page_size").number(kPageTokens);
  json.key("max_running_requests")
      .number(capacity.slots)
      .key("enable_memory_saver")
      .boolean(service.training.announced);
  json.key("enable_return_routed_experts").boolean(capacity.routed_experts_per_row > 0).end_object();
  return out;
}

std::string model_info_json(const Service& service) {
  std::string out;
  JsonWriter json(out);
  write_identity(json.begin_object(), service);
  json.key("is_generation").boolean(true).key("model_type").string(service.model.spec.family).end_object();
  return out;
}

std::string weight_version_json(const Service& service) {
  std::string out;
  JsonWriter(out).begin_object().key("weight_version").string(*service.engine->status().weight_version).end_object();
  return out;
}

std::string loads_json(const Service& service) {
  // Before the engine is asked, so that a request which reaches it meanwhile is not missed.
  const int unsubmitted = service.registry.unsubmitted();
  const EngineStatus status = service.engine->status();
  const int waiting = status.waiting + unsubmitted;
  const std::int64_t tokens = status.kv_pages_used * kPageTokens;
  std::string out;
  JsonWriter json(out);
  json.begin_array().begin_object().key("dp_rank").number(0).key("num_reqs").number(status.running + waiting);
  json.key("num_running_reqs").number(status.running).key("num_waiting_reqs").number(waiting);
  json.key("num_tokens").number(tokens).key("num_used_tokens").number(tokens);
  json.key("max_total_num_tokens").number(status.kv_pages_total * kPageTokens).end_object().end_array();
  return out;
}

std::string world_size_json(const Service& service) {
  return R"({"world_size":)" + std::to_string(service.engine->cards()) + "}";
}

std::string is_paused_json(const Service& service) {
  return service.engine->status().paused ? R"({"is_paused":true})" : R"({"is_paused":false})";
}

// To vLLM, a pause is the lightest sleep.
std::string is_sleeping_json(const Service& service) {
  const EngineStatus status = service.engine->status();
  return status.paused || status.released.weights || status.released.kv_cache ? R"({"is_sleeping":true})"
                                                                              : R"({"is_sleeping":false})";
}

}  // namespace moebius
