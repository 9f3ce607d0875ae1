#include "tasks/habits.h"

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

}  // namespace gloam
