#include <iostream>

#include "base/log.h"
#include "cli/commands.h"
#include "cli/settings.h"
#include "model/generation.h"
#include "train/loaded_model.h"

namespace gloam::cli {
namespace {

constexpr std::string_view kPartialCharacter = "\uFFFD";  // what a tokenizer decodes half a character to

template <typename Value>
Json or_null(const std::optional<Value>& value) {
  return value ? Json(*value) : Json();
}

}  // namespace

void run_generate(const Options& options, World& world) {
  const auto text = options.get<std::string>("prompt");
  const ExecutionSettings execution = execution_settings(options);
  const ops::KernelScope kernels(execution.kernels, execution.type);
  TextWorker worker;
  const Mesh mesh;
  LoadedModel loaded(find_folders(sources(options), /*with_weights=*/true, worker, world), model_settings(options), {},
                     mesh);
  check_attention_form(loaded.model(), execution.attention);
  const fs::path& folder = loaded.folders().model;
  const Json prompt = worker.request({{"op", "prompt"},
                                      {"model", folder.string()},
                                      {"text", text},
                                      {"system", or_null(options.find<std::string>("system"))},
                                      {"chat", options.get<bool>("chat")},
                                      {"thinking", or_null(options.find<bool>("thinking"))}});
  const std::vector<int64_t> stop_ids = prompt.at("stop_ids");
  Continuation continuation(
      loaded.model(), prompt.at("ids"), execution.type, execution.attention,
      {options.get<double>("temperature"), options.get<double>("top-p"), options.get<uint64_t>("seed")});

  const bool streaming = !options.get<bool>("json");
  const auto most_tokens = options.get<int64_t>("max-new-tokens");
  std::vector<int64_t> ids;
  std::string answer;
  size_t shown = 0;
  while (std::ssize(ids) < most_tokens) {
    const int64_t id = continuation.next_token();
    if (std::ranges::count(stop_ids, id) > 0) break;
    ids.push_back(id);
    answer = worker.decode(folder, {ids}).front();
    if (!streaming || answer.ends_with(kPartialCharacter) || answer.size() <= shown) continue;
    std::cout << answer.substr(std::exchange(shown, answer.size())) << std::flush;
  }
  const bool cut = std::ssize(ids) == most_tokens;
  print_result(
      options, world,
      {{"text", answer}, {"ids", ids}, {"prompt_ids", prompt.at("ids")}, {"finish_reason", cut ? "length" : "stop"}},
      answer.substr(std::min(shown, answer.size())));
  if (cut) log::info("(stopped at --max-new-tokens ", most_tokens, ")");
}

}  // namespace gloam::cli
