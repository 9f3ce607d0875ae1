#include "base/clock.h"
#include "base/log.h"
#include "cli/commands.h"
#include "cli/run_result.h"
#include "cli/settings/long_runs.h"
#include "data/sources.h"
#include "tasks/memory.h"

namespace gloam::cli {
namespace {

constexpr double kSecondsBetweenReports = 30;  // where there is no terminal

// Over the answers whose row has a turn of its own to compare with.
struct CallCounts {
  int64_t expected = 0;
  int64_t made = 0;
  int64_t matching = 0;
};

Json describe(const Answer& answer, const Prompt& prompt, const Json& text) {
  const std::vector<int64_t> ids = spoken_ids(answer);
  return {{"text", text},
          {"ids", ids},
          {"logprobs", std::vector(answer.logprobs.begin(), answer.logprobs.begin() + std::ssize(ids))},
          {"prompt_ids", prompt.ids},
          {"finish_reason", finish_reason(answer)}};
}

// Prints a JSON line for each answer, in the dataset's order, as soon as those before it are done.
class AnswerLines {
 public:
  AnswerLines(Prompter& prompter, const Sampling& sampling)
      : prompter_(prompter),
        sampling_(sampling),
        total_(std::ssize(prompter.list().prompts) * sampling.answers_per_prompt) {}

  void on_token(int64_t index, const Answer& answer) {
    ++tokens_;
    if (answer.finish != Finish::kNotYet) held_.emplace(index, answer);
    while (const auto next = held_.extract(printed_)) print_line(printed_++, next.mapped());
    if (since_report_.seconds() < (log::terminal_columns() > 0 ? 0.2 : kSecondsBetweenReports)) return;
    since_report_ = Stopwatch();
    const std::string progress = concat("answer ", printed_ + std::ssize(held_), "/", total_, ", ", rate());
    log::terminal_columns() > 0 ? log::status(progress) : log::write_line(progress);
  }

  void summarize() const {
    log::info("Wrote ", counted(total_, "answer"), " of ", counted(tokens_, "token"), " in all, at ", rate(), ".",
              cut_ > 0 ? concat(" ", cut_, " stopped at ", describe_limit(sampling_), ".") : "");
    if (calls_.expected == 0) return;
    log::info(grouped_digits(calls_.matching), " of the rows' ", counted(calls_.expected, "tool call"), " (",
              fixed(100.0 * static_cast<double>(calls_.matching) / static_cast<double>(calls_.expected), 1),
              "%) were made with the same name and arguments. The model made ",
              counted(calls_.made - calls_.matching, "other call"), ".");
  }

 private:
  std::string rate() const { return fixed(static_cast<double>(tokens_) / clock_.seconds(), 1) + " tokens/s"; }

  void print_line(int64_t index, const Answer& answer) {
    const int64_t prompt = index / sampling_.answers_per_prompt;
    const Json& row = prompter_.row_of(prompt);
    const Json read = prompter_.read(prompt, answer);
    Json line{{"source", row["source"]}};
    line.update(row["context"]);
    line.update(row["columns"]);
    if (row.contains("reference")) line["reference"] = row["reference"];
    if (sampling_.answers_per_prompt > 1) line["generation"] = index % sampling_.answers_per_prompt;
    line.update(describe(answer, prompter_.list().prompts[prompt], read["text"]));
    const Json calls = read.value("/message/tool_calls"_json_pointer, Json::array());
    if (!calls.empty()) line["tool_calls"] = calls;
    if (read.contains("matching_calls")) {
      line["matching_calls"] = read["matching_calls"];
      calls_.expected += std::ssize(row["reference"].value("tool_calls", Json::array()));
      calls_.made += std::ssize(calls);
      calls_.matching += read["matching_calls"].get<int64_t>();
    }
    cut_ += answer.finish == Finish::kLength ? 1 : 0;
    require_unchanged_mappings();
    log::status("");
    print(to_line(line) + '\n');
  }

  Prompter& prompter_;
  const Sampling& sampling_;
  int64_t total_;
  std::map<int64_t, Answer> held_;
  int64_t printed_ = 0;
  int64_t tokens_ = 0;
  int64_t cut_ = 0;
  CallCounts calls_;
  Stopwatch clock_;
  Stopwatch since_report_;
};

void read_dataset(const Options& options, Prompter& prompter, TextWorker& worker) {
  const auto share = options.get<double>("eval-share");
  Prompter::Room room{0, options.find<int64_t>("limit").value_or(INT64_MAX)};
  for (const std::string& source : options.get<std::vector<std::string>>("dataset")) {
    room.to_read = options.find<int64_t>("max-rows").value_or(INT64_MAX);
    for (const DataFile& file : find_data_files(source, worker, data_use(options))) {
      require(file.documents.empty() && !megatron_corpus_at(file.path), source,
              " is a corpus of documents, and has no prompts to answer.");
      prompter.add_file(file.path, share, room, prompt_settings(options));
    }
  }
  require(!prompter.list().prompts.empty(), "the dataset has no rows",
          share > 0 ? " that --eval-share holds out." : ".");
  if (share > 0) log::info("Only the rows that --eval-share holds out are used.");
}

void answer_prompt(const Options& options, Engine& engine, const Prompt& prompt, const Sampling& sampling,
                   Prompter& prompter, World& world) {
  const bool streams = world.leads() && !options.get<bool>("json");
  const auto show = [&](int64_t /*index*/, const Answer& answer) {
    if (streams) print(prompter.stream(answer, answer.finish != Finish::kNotYet));
  };
  const Answer answer = engine.generate({prompt}, sampling, {show}).front();
  if (!world.leads()) return;
  print_result(options, world, describe(answer, prompt, prompter.read(0, answer)["text"]), "");
  if (answer.finish == Finish::kLength) log::info("(stopped at ", describe_limit(sampling), ")");
}

}  // namespace

void run_generate(const Options& typed, World& world) {
  const Options options = for_answering(typed, world);
  const std::optional<std::string> text = options.find<std::string>("prompt");
  Sampling sampling = sampling_settings(options);
  if (text) {  // A training recipe names a dataset, and --prompt must still work beside one.
    options.warn_unused({"dataset", "limit", "turns"}, "--prompt");
    require<UsageError>(sampling.answers_per_prompt == 1,
                        "--num-generations goes with --dataset. Put the prompt in one.");
  } else {
    require<UsageError>(options.given("dataset"), "--prompt or --dataset is required. See `gloam generate --help`.");
    require<UsageError>(options.get<bool>("chat"),
                        "--no-chat goes with --prompt. A dataset's rows bring their own form.");
  }
  const EngineSettings settings = engine_settings(options);
  TextWorker worker;
  const Folders folders = find_folders(sources(options), /*with_weights=*/true, worker, world);
  Prompter prompter(worker, folders.text, text_options(options));
  PromptList list;
  // All rows are read before the model is loaded, so that a bad one costs no time.
  Engine engine(folders, settings, world, [&](const LoadedModel& declared) {
    list = PromptList::from_json(world.from_leader([&] {
      text ? prompter.add_text(*text, options.find<std::string>("system"), options.get<bool>("chat"),
                               prompt_settings(options))
           : read_dataset(options, prompter, worker);
      return prompter.list().to_json();
    }));
    return fit_weights(settings, declared, world);
  });
  sampling.stop_ids = list.stop_ids;
  if (text) return answer_prompt(options, engine, list.prompts.front(), sampling, prompter, world);

  AnswerLines lines(prompter, sampling);
  const auto on_token = [&](int64_t index, const Answer& answer) {
    if (world.leads()) lines.on_token(index, answer);
  };
  engine.generate(list.prompts, sampling, {on_token});
  lines.summarize();
}

}  // namespace gloam::cli
