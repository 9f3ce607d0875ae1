#include <unistd.h>

#include <iostream>

#include "base/log.h"
#include "base/printable.h"
#include "base/random.h"
#include "base/stop_signals.h"
#include "cli/commands.h"
#include "cli/run_result.h"
#include "cli/settings/long_runs.h"
#include "tasks/memory.h"

namespace gloam::cli {
namespace {

constexpr std::string_view kBlanks = " \t\r";

bool is_typed() { return isatty(STDIN_FILENO) != 0; }

// A line that ends in a backslash goes on in the next.
std::optional<std::string> read_text(const std::string& cue) {
  std::string text;
  for (std::string line;; text.back() = '\n') {
    if (is_typed()) std::cerr << printable(text.empty() ? cue : "... ") << std::flush;
    if (!std::getline(std::cin, line)) return text.empty() ? std::nullopt : std::optional(text);
    text += line.substr(0, line.find_last_not_of(kBlanks) + 1);
    if (!text.ends_with('\\')) return text;
  }
}

// Rank 0's side of the conversation. Only the answers go to stdout.
class Conversation {
 public:
  Conversation(const Options& options, TextWorker& worker, const fs::path& model)
      : settings_(prompt_settings(options)), blank_(worker, model, text_options(options)), prompter_(blank_) {
    if (const auto system = options.find<std::string>("system")) opening_["system"] = *system;
    if (const auto file = options.find<std::string>("tools")) {
      opening_["tools"] = Json::parse(read_file(*file), nullptr, /*allow_exceptions=*/false);
      require<UsageError>(opening_["tools"].is_structured(), "--tools ", *file,
                          " must be a JSON list of tools, in UTF-8.");
    }
  }

  // A template that cannot take the tools or the system message is refused before anything is typed.
  void try_out() {
    messages_.push_back({{"role", "user"}, {"content", "Hello."}});
    build_prompt();
    messages_.clear();
  }

  // The PromptList for the next answer, or null once the input has ended. A person who types may try again.
  Json next_prompt(const Engine& engine, const Sampling& sampling) {
    for (size_t kept = messages_.size(); read_turn(); kept = messages_.size()) {
      try {
        build_prompt();
        engine.room_after(prompter_.list().prompts.front(), sampling);
        return prompter_.list().to_json();
      } catch (const Error& error) {
        if (!is_typed()) throw;
        log::warning("that was left out, and /clear starts anew: ", error.what());
        messages_.erase(messages_.begin() + static_cast<int64_t>(std::min(kept, messages_.size() - 1)),
                        messages_.end());
      }
    }
    return nullptr;
  }

  void show(const Answer& answer, bool is_whole) { print(prompter_.stream(answer, is_whole) + (is_whole ? "\n" : "")); }
  void add(const Answer& answer) { messages_.push_back(prompter_.read(0, answer).at("message")); }

 private:
  void build_prompt() {
    Json row = opening_;
    row["messages"] = messages_;
    prompter_ = blank_;
    prompter_.add_rows(Json::array({row}), settings_, "the conversation");
  }

  // A result for each call that the model has made, or else a message of the user's.
  bool read_turn() {
    Json calls = messages_.empty() ? Json::array() : messages_.back().value("tool_calls", Json::array());
    for (size_t answered = 0; answered < std::max<size_t>(calls.size(), 1);) {
      const std::string name = calls.empty() ? "" : calls[answered]["function"]["name"].get<std::string>();
      const std::optional<std::string> bytes = read_text(calls.empty() ? "> " : concat("result of ", name, "> "));
      if (!bytes) return false;
      const std::optional<std::string> text = utf8_text(*bytes);
      if (!text) {
        require(is_typed(), "the input is not UTF-8. Save it in that encoding.");
        log::warning("that was left out, since it is not UTF-8.");
        continue;
      }
      if (text == "/clear") {
        messages_.clear();
        calls.clear();
        answered = 0;
        log::info("The conversation starts anew.");
        continue;
      }
      if (text->empty() && calls.empty()) continue;
      messages_.push_back(calls.empty() ? Json{{"role", "user"}, {"content", *text}}
                                        : Json{{"role", "tool"}, {"name", name}, {"content", *text}});
      ++answered;
    }
    return true;
  }

  PromptSettings settings_;
  Prompter blank_;
  Prompter prompter_;
  Json opening_ = Json::object();
  Json messages_ = Json::array();
};

}  // namespace

void run_chat(const Options& typed, World& world) {
  const Options options = for_answering(typed, world);
  Sampling sampling = sampling_settings(options);
  const EngineSettings settings = engine_settings(options);
  const Folders folders = [&] {
    TextWorker downloader;
    return find_folders(sources(options), /*with_weights=*/true, downloader, world);
  }();
  TextWorker worker;
  Conversation conversation(options, worker, folders.text);
  if (world.leads()) with_interrupts_held([&] { conversation.try_out(); });  // which starts the worker
  Engine engine(folders, settings, world,
                [&](const LoadedModel& declared) { return fit_weights(settings, declared, world); });
  if (is_typed()) log::info("Ctrl-C stops an answer, /clear starts anew, and Ctrl-D ends the chat.");

  const GenerationHooks hooks{.on_token =
                                  [&](int64_t /*index*/, const Answer& answer) {
                                    if (world.leads()) conversation.show(answer, /*is_whole=*/false);
                                  },
                              .is_cancelled = [] { return take_stop_signal() != 0; }};
  for (Json next; !(next = world.from_leader([&] { return conversation.next_prompt(engine, sampling); })).is_null();) {
    const PromptList list = PromptList::from_json(next);
    sampling.stop_ids = list.stop_ids;
    if (is_typed()) catch_next_interrupt();
    take_stop_signal();
    const Answer answer = engine.generate(list.prompts, sampling, hooks).front();
    sampling.seed = derive(sampling.seed, "next turn");
    if (!world.leads()) continue;
    require_unchanged_mappings();
    conversation.show(answer, /*is_whole=*/true);
    if (answer.finish == Finish::kLength) log::info("(stopped at ", describe_limit(sampling), ")");
    conversation.add(answer);
  }
}

}  // namespace gloam::cli
