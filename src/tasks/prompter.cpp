#include "tasks/prompter.h"

#include "base/log.h"
#include "data/held_out.h"
#include "data/token_store.h"

namespace gloam {
namespace {

constexpr std::string_view kPartialCharacter = "\uFFFD";  // what a tokenizer decodes half a character to
constexpr int64_t kTokensOfPromptsEnd = 8;                // which show whether it has opened a think block

template <typename Value>
Json or_null(const std::optional<Value>& value) {
  return value ? Json(*value) : Json();
}

}  // namespace

Json PromptList::to_json() const {
  Json pairs = Json::array();
  for (const Prompt& prompt : prompts) pairs.push_back(Json::array({prompt.ids, prompt.name}));
  return {{"prompts", pairs}, {"stop_ids", stop_ids}};
}

PromptList PromptList::from_json(const Json& value) {
  PromptList list{.stop_ids = value.at("stop_ids")};
  for (const Json& pair : value.at("prompts")) list.prompts.push_back({pair[0], pair[1]});
  return list;
}

Json Prompter::request(const char* op, Json fields, const TextWorker::Listener& listener) {
  fields.update({{"op", op}, {"model", model_.string()}, {"options", text_options_}});
  return worker_->request(fields, listener);
}

// `listener` sees each note, and each row once it is in the list.
Json Prompter::add(const char* op, Json fields, const PromptSettings& settings, const TextWorker::Listener& listener) {
  fields.update({{"thinking", or_null(settings.thinking)},
                 {"all_turns", settings.all_turns},
                 {"stop_tokens", settings.stop_tokens},
                 {"manners", settings.manners}});
  Json result = request(op, std::move(fields), [&](const Json& line) {
    if (line.contains("row")) {
      Json& row = rows_.emplace_back(line["row"]);
      list_.prompts.push_back({row.at("ids")});
      row.erase("ids");
    }
    listener(line);
  });
  list_.stop_ids = result.at("stop_ids").get<std::vector<int64_t>>();
  return result;
}

void Prompter::add_text(const std::string& text, const std::optional<std::string>& system, bool chat,
                        const PromptSettings& settings) {
  const Json result = add("prompt", {{"text", text}, {"system", or_null(system)}, {"chat", chat}}, settings, nullptr);
  list_.prompts.push_back({result.at("ids")});
  rows_.push_back({{"context", Json::object()}});
}

void Prompter::add_rows(const Json& rows, const PromptSettings& settings, const std::string& name) {
  add("prompts", {{"dataset", rows}, {"name", name}}, settings, [&](const Json& line) {
    if (line.contains("note")) return log::warning_once(line["note"]);
    list_.prompts.back().name =
        name.empty() ? concat("rows[", rows_.back().at("number").get<int64_t>() - 1, "]") : name;
  });
}

void Prompter::add_file(const fs::path& file, double held_out_share, Room& room, const PromptSettings& settings) {
  const HeldOutRows held_out(file, held_out_share);
  const Json lots = held_out_share > 0 ? Json{held_out.start, HeldOutRows::kStride, held_out.below} : Json();
  const Json wanted{{"dataset", file.string()}, {"lots", lots}, {"limit", room.to_take}, {"max_rows", room.to_read}};
  int64_t latest = 0;
  const Json result = add("prompts", wanted, settings, [&](const Json& line) {
    if (line.contains("note")) return log::warning(file.string(), ": ", line["note"].get<std::string>());
    const RowPlace place{rows_.back().at("line"), rows_.back().at("number")};
    room.to_take -= std::exchange(latest, place.number) != place.number ? 1 : 0;
    rows_.back()["source"] = place.in(file);
    list_.prompts.back().name = place.in(file) + ": the prompt";
  });
  room.to_read -= result.at("rows_read").get<int64_t>();
}

Json Prompter::read(int64_t prompt, const Answer& answer) {
  const std::vector<int64_t>& ids = list_.prompts.at(prompt).ids;
  const Json& row = row_of(prompt);
  const Json& context = row.at("context");
  Json fields{{"ids", spoken_ids(answer)}};
  if (context.contains("messages")) {
    fields.update({{"after", std::vector(ids.end() - std::min(std::ssize(ids), kTokensOfPromptsEnd), ids.end())},
                   {"tools", context.value("tools", Json::array())},
                   {"reference", row.value("reference", Json())}});
  }
  return request("answer", fields, [](const Json& line) { log::warning_once(line.at("note")); });
}

std::string Prompter::stream(const Answer& answer, bool is_whole) {
  const std::string text = worker_->decode(model_, {spoken_ids(answer)}).front();
  if (text.size() <= streamed_ || (!is_whole && text.ends_with(kPartialCharacter))) return "";
  return text.substr(std::exchange(streamed_, text.size()));
}

std::vector<int64_t> spoken_ids(const Answer& answer) {
  return {answer.ids.begin(), answer.ids.end() - (answer.finish == Finish::kStop ? 1 : 0)};
}

std::string describe_limit(const Sampling& sampling) {
  return sampling.max_new_tokens ? concat("--max-new-tokens ", *sampling.max_new_tokens)
                                 : "the end of the model's context";
}

}  // namespace gloam
