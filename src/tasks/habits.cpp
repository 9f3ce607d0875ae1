#include "tasks/habits.h"

#include "base/random.h"
#include "formats/checkpoint.h"

namespace gloam {
namespace {

void adopt_habits(TextFiles& text, const Folders& folders, const Json& options, const Json& manners,
                  TextWorker& worker) {
  const Json habits =
      worker.request({{"op", "habits"}, {"model", folders.text.string()}, {"options", options}, {"manners", manners}});
  text.add_end_tokens(habits.at("end_ids"), text_config(read_model_config(folders.text)));
  text.wrap_templates(habits.at("before"), habits.at("after"), habits.at("drop_from"));
}

uint64_t hash_of(std::span<const int32_t> ids) {
  uint64_t hash = 0;
  for (const int32_t id : ids) hash = derive(hash, static_cast<uint64_t>(id));
  return hash;
}

// As Manner.joined_with in python/gloam_worker/manner.py.
void join_into(Json& manners, const Json& manner) {
  if (manners.empty()) return manners.push_back(manner);
  Json shared = Json::object();
  for (const auto& [name, value] : manner.at("variables").items()) {
    if (manners[0]["variables"].value(name, Json()) == value) shared[name] = value;
  }
  const double lead = manners[0]["reasoning_lead"].get<double>() + manner.at("reasoning_lead").get<double>();
  manners[0] = {{"reasoning_lead", lead}, {"variables", shared}};
}

}  // namespace

TextFiles text_as_taught(const Folders& folders, const Json& options, const Json& manners, TextWorker& worker) {
  TextFiles text = read_text_files(folders);
  if (options.contains("chat-template")) text.replace_templates(options["chat-template"]);
  if (!manners.empty()) adopt_habits(text, folders, options, manners, worker);
  return text;
}

TextFiles text_as_merged(const Folders& folders, TextWorker& worker) {
  TextFiles text = read_text_files(folders);
  const bool has_own_text = folders.text != folders.model;
  if (has_own_text && fs::exists(folders.text / "tokenizer.json")) {
    adopt_habits(text, folders, Json::object(), Json::array(), worker);
  }
  return text;
}

void TaughtManners::remember(std::span<const int32_t> ids, const Json& manner) {
  by_tokens_[hash_of(ids)] = &*distinct_.insert(manner).first;
}

void TaughtManners::backward(std::span<const int32_t> ids) {
  if (const auto known = by_tokens_.find(hash_of(ids)); known != by_tokens_.end()) join_into(pending_, *known->second);
}

void TaughtManners::step() {
  for (const Json& manner : pending_) join_into(taught_, manner);
  discard();
}

void TaughtManners::restore(const Json& manners) {
  discard();
  taught_ = Json::array();
  for (const Json& manner : manners) join_into(taught_, manner);
}

}  // namespace gloam
