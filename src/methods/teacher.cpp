#include "methods/teacher.h"

#include "base/log.h"
#include "formats/peft.h"
#include "weights/base_model.h"
#include "weights/sources.h"

namespace gloam {

Teacher::Teacher(const OnPolicySettings& settings, const Engine& student, GoBetween& go_between)
    : go_between_(&go_between) {
  const std::string name = settings.teacher.value_or("");
  if (!is_url(name)) {
    try {
      load(name, student);
    } catch (const UsageError& error) {
      fail<UsageError>("--teacher ", name, ": ", error.what());
    }
    return;
  }
  address_ = {{"url", name}, {"timeout", settings.server_timeout}};
  Json request{{"op", "same_vocabulary"}, {"model", student.loaded().folders().text.string()}};
  request.update(address_);
  go_between.ask(request);
}

Config Teacher::find_config(const std::string& name, TextWorker& worker, World& world) {
  require<SharedError>(!fs::exists(fs::path(name) / kAdapterConfigFile), "--teacher ", name,
                       " is an adapter. Merge it into its base with `gloam export`, and name the result.");
  try {
    return gloam::find_config(name, worker, world).first;
  } catch (const Error& error) {
    fail<SharedError>("--teacher ", name, ": ", error.what());
  }
}

MeshSettings Teacher::mesh_for(const Model& declared, MeshSettings of_student) {
  if (!declared.has_experts()) of_student.expert = 1;
  return of_student;
}

void Teacher::load(const std::string& name, const Engine& student) {
  World& world = go_between_->world();
  const Folders folders = find_folders({name, std::nullopt}, /*with_weights=*/true, go_between_->worker(), world);
  const Mesh alone;
  const Model declared(model_config(folders), {}, alone);
  const int64_t own = declared.config().size("vocab_size");
  const int64_t wanted = student.model().config().size("vocab_size");
  // Sizes of one family pad their tables differently. A larger one is the same vocabulary if the tokenizers say so.
  const bool may_be_padded = own > wanted && fs::exists(folders.text / "tokenizer.json");
  require<SharedError>(own == wanted || may_be_padded, "--teacher ", name, " has a vocabulary of ",
                       counted(own, "token"), ", and the model one of ", grouped_digits(wanted),
                       ". Distillation compares the two token by token, so choose a teacher with the same tokenizer.");
  go_between_->ask({{"op", "same_vocabulary"},
                    {"model", student.loaded().folders().text.string()},
                    {"teacher", folders.text.string()}});

  ExecutionSettings execution = student.execution();
  execution.attention = AttentionForm::kAuto;
  execution.offload = {.base = execution.offload.base};
  const EngineSettings settings{{}, mesh_for(declared, student.model().mesh().settings), execution};
  engine_ = std::make_unique<Engine>(folders, settings, world);
  world.require_agreement({{"the teacher", fingerprint()}});
  log::info("The teacher, ", name, ": ", engine_->loaded().describe());
}

Json Teacher::fingerprint() const {
  return engine_ ? Json(concat(std::hex, engine_->loaded().fingerprint(ByteSample::kStrides))) : Json();
}

// A row's log-probability is that of the next token, and a sample's last row has none.
Tensor Teacher::score(const Batch& batch, double temperature) {
  return (engine_ ? Scorer(*engine_).logprobs(batch, {.temperature = temperature}) : ask_server(batch)).roll(1);
}

Tensor Teacher::ask_server(const Batch& batch) {
  Json request{{"op", "score"}, {"adapter", nullptr}};
  request.update(address_);
  for (const Sample& sample : batch.samples()) request["sequences"].push_back(sample.ids);
  const Json result = go_between_->ask(request);
  std::vector<float> logprobs;
  for (const Json& of_sample : result.at("logprobs")) {
    for (const Json& value : of_sample) logprobs.push_back(value);
    logprobs.push_back(0);
  }
  return at::tensor(logprobs);
}

}  // namespace gloam
