#include "base/log.h"
#include "base/random.h"
#include "cli/commands.h"
#include "cli/run_result.h"
#include "cli/settings/long_runs.h"
#include "data/held_out.h"
#include "data/sources.h"
#include "engine/engine.h"

namespace gloam::cli {
namespace {

constexpr std::string_view kPartialCharacter = "\uFFFD";  // what a tokenizer decodes half a character to

template <typename Value>
Json or_null(const std::optional<Value>& value) {
  return value ? Json(*value) : Json();
}

class Generator {
 public:
  Generator(const Options& options, World& world)
      : options_(options),
        world_(world),
        text_options_(text_options(options)),
        engine_(find_folders(sources(options), /*with_weights=*/true, worker_, world),
                {model_settings(options), {}, execution_settings(options)}, world),
        most_tokens_(options.find<int64_t>("max-new-tokens")) {}

  void answer_prompt() {
    const Json prompt = worker_.request(request("prompt", {{"text", options_.get<std::string>("prompt")},
                                                           {"system", or_null(options_.find<std::string>("system"))},
                                                           {"chat", options_.get<bool>("chat")}}));
    const bool streaming = !options_.get<bool>("json");
    size_t shown = 0;
    const auto show = [&](const std::vector<int64_t>& ids) {
      const std::string text = streaming ? decode(ids) : "";
      if (text.ends_with(kPartialCharacter) || text.size() <= shown) return;
      print(text.substr(std::exchange(shown, text.size())));
    };
    const Json answer = generate(prompt.at("ids"), prompt.at("stop_ids"), options_.get<uint64_t>("seed"), show);
    const std::string text = answer["text"];
    print_result(options_, world_, answer, text.substr(std::min(shown, text.size())));
    if (answer["finish_reason"] == "length") log::info("(stopped at ", limit(), ")");
  }

  // A JSON line for each row, as soon as it is done. Its seed depends on its place alone.
  void continue_dataset() {
    const std::vector<Json> rows = read_prompts();
    int64_t cut = 0;
    for (size_t index = 0; index < rows.size(); ++index) {
      log::status(concat("row ", index + 1, "/", rows.size()));
      const Json& row = rows[index];
      const uint64_t seed = derive(options_.get<uint64_t>("seed"), row["number"].get<uint64_t>());
      Json line{{"source", row["source"]}};
      line.update(row["context"]);
      line["reference"] = row["reference"];
      line.update(generate(row["ids"], stop_ids_, seed));
      cut += line["finish_reason"] == "length" ? 1 : 0;
      log::status("");
      print(to_line(line) + '\n');
    }
    log::info("Continued ", counted(std::ssize(rows), "row"), ", of which ", cut, " stopped at ", limit(), ".");
  }

 private:
  std::string limit() const {
    return most_tokens_ ? concat("--max-new-tokens ", *most_tokens_) : "the end of the model's context";
  }

  // How many tokens may follow a prompt of this length. `what` names it.
  int64_t room_after(int64_t prompt_tokens, const std::string& what) const {
    if (most_tokens_) return *most_tokens_;
    const int64_t context = engine_.model().config().size("max_position_embeddings", Config::kLargestSize);
    require(prompt_tokens < context, what, " has ", counted(prompt_tokens, "token"),
            ", which leaves no room in the model's context of ", grouped_digits(context),
            ". Shorten it, or go beyond with --max-new-tokens.");
    return context - prompt_tokens;
  }

  Json request(const char* op, Json fields) const {
    fields.update({{"op", op},
                   {"model", engine_.loaded().folders().text.string()},
                   {"options", text_options_},
                   {"thinking", or_null(options_.find<bool>("thinking"))}});
    return fields;
  }

  // All before the first is answered, so that a bad row costs no generation.
  std::vector<Json> read_prompts() {
    const auto share = options_.get<double>("eval-share");
    const size_t most_rows = options_.find<size_t>("limit").value_or(SIZE_MAX);
    std::vector<Json> rows;
    for (const std::string& source : options_.get<std::vector<std::string>>("dataset")) {
      for (const fs::path& file : find_data_files(source, worker_, data_use(options_))) {
        const HeldOutRows held_out(file, share);
        const Json lots = share > 0 ? Json{held_out.start, HeldOutRows::kStride, held_out.below} : Json();
        const auto listen = [&](const Json& line) {
          if (line.contains("note")) return log::warning(file.string(), ": ", line["note"].get<std::string>());
          Json& row = rows.emplace_back(line.at("row"));
          row["source"] = RowPlace{row.at("line"), row.at("number")}.in(file);
          room_after(std::ssize(row.at("ids")), concat(row["source"].get<std::string>(), ": the prompt"));
        };
        const Json fields{{"dataset", file.string()}, {"lots", lots}, {"limit", most_rows - rows.size()}};
        stop_ids_ = worker_.request(request("prompts", fields), listen).at("stop_ids").get<std::vector<int64_t>>();
      }
    }
    require(!rows.empty(), "the dataset has no rows", share > 0 ? " that --eval-share holds out." : ".");
    if (share > 0) log::info("Only the rows that --eval-share holds out are used.");
    return rows;
  }

  std::string decode(const std::vector<int64_t>& ids) {
    return worker_.decode(engine_.loaded().folders().text, {ids}).front();
  }

  // `on_token` sees the answer so far.
  Json generate(const std::vector<int64_t>& prompt, const std::vector<int64_t>& stop_ids, uint64_t seed,
                const Engine::TokenListener& on_token = nullptr) {
    const int64_t room = room_after(std::ssize(prompt), "the prompt");
    const std::vector<int64_t> ids = engine_.generate(
        prompt, {options_.get<double>("temperature"), options_.get<double>("top-p"), seed, room, stop_ids}, on_token);
    require_unchanged_mappings();
    return {{"text", decode(ids)},
            {"ids", ids},
            {"prompt_ids", prompt},
            {"finish_reason", std::ssize(ids) == room ? "length" : "stop"}};
  }

  const Options& options_;
  World& world_;
  Json text_options_;
  TextWorker worker_;
  Engine engine_;
  std::optional<int64_t> most_tokens_;
  std::vector<int64_t> stop_ids_;
};

}  // namespace

// A training recipe names a dataset, and --prompt must still work beside one.
void run_generate(const Options& typed, World& world) {
  const Options options = with_result_of_recipe(typed);
  if (options.given("prompt")) {
    options.warn_unused({"dataset", "limit"}, "--prompt");
    return Generator(options, world).answer_prompt();
  }
  require<UsageError>(options.given("dataset"), "--prompt or --dataset is required. See `gloam generate --help`.");
  require<UsageError>(!options.given("system") && options.get<bool>("chat"),
                      "--system and --no-chat go with --prompt. A dataset's rows bring their own form.");
  Generator(options, world).continue_dataset();
}

}  // namespace gloam::cli
