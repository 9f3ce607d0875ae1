// The text around generation: from rows to prompts, and from answers back to text. It works on one rank.
#pragma once

#include "data/text_worker.h"
#include "engine/sampling.h"

namespace gloam {

struct PromptSettings {
  std::optional<bool> thinking{};
  bool all_turns = false;
  Json stop_tokens = Json::array();  // beside the model's own: ids, or spellings
  Json manners{};  // of a model in training: see TaughtManners. A conversation's row then has its own `manner`
};

// What one rank reads, and then shares with the others.
struct PromptList {
  std::vector<Prompt> prompts{};
  std::vector<int64_t> stop_ids{};

  Json to_json() const;
  static PromptList from_json(const Json& value);
};

class Prompter {
 public:
  // `model` has the tokenizer, and `text_options` are those of python/gloam_worker/options.py.
  Prompter(TextWorker& worker, fs::path model, Json text_options)
      : worker_(&worker), model_(std::move(model)), text_options_(std::move(text_options)) {}

  // These add to the list. A row may give several prompts.
  void add_text(const std::string& text, const std::optional<std::string>& system, bool chat,
                const PromptSettings& settings);
  // Messages call each row by its index, unless there is a `name` for it.
  void add_rows(const Json& rows, const PromptSettings& settings, const std::string& name = "");
  // How many more rows may be read, and how many of those may be taken.
  struct Room {
    int64_t to_read;
    int64_t to_take;
  };
  // Takes the first rows, or with a `held_out_share` the first of those that it holds out, and uses up `room`.
  void add_file(const fs::path& file, double held_out_share, Room& room, const PromptSettings& settings);

  const PromptList& list() const { return list_; }

  // Of a prompt that a row gave: its `source`, its `context`, the row's other `columns`, and any `reference`.
  const Json& row_of(int64_t prompt) const { return rows_.at(prompt); }

  // The answer's `text`, and after a conversation the `message` that it spells. Where the reference calls tools, also
  // the number of `matching_calls`. Without a tokenizer the text is null.
  Json read(int64_t prompt, const Answer& answer);

  // The text that an answer has gained since the last call. It holds back half a character until the answer ends.
  std::string stream(const Answer& answer, bool is_whole);

 private:
  Json request(const char* op, Json fields, const TextWorker::Listener& listener = nullptr);
  Json add(const char* op, Json fields, const PromptSettings& settings, const TextWorker::Listener& listener);

  TextWorker* worker_;
  fs::path model_;
  Json text_options_;
  PromptList list_;
  std::vector<Json> rows_;
  size_t streamed_ = 0;
};

// Without the token that stopped it.
std::vector<int64_t> spoken_ids(const Answer& answer);

inline const char* finish_reason(const Answer& answer) { return answer.finish == Finish::kStop ? "stop" : "length"; }

// "--max-new-tokens 8", or the end of the context.
std::string describe_limit(const Sampling& sampling);

}  // namespace gloam
