#include "shoal/training/report/run_card.h"

#include <cctype>
#include <cmath>
#include <iomanip>
#include <set>

#include "shoal/core/strings.h"

namespace shoal::report {
namespace {

std::string origin_paragraph(const RunSummary& run) {
  std::vector<std::string> methods;
  if (run.objective != data::ObjectiveKind::Sft) {
    std::string& name = methods.emplace_back(name_of(run.objective));
    for (char& letter : name) letter = static_cast<char>(std::toupper(letter));
  }
  if (run.lora_rank) methods.push_back(concat("LoRA of rank ", *run.lora_rank));
  const std::string method = methods.empty() ? "" : ", using " + join(methods, " and ");
  if (!run.base) return concat("Trained with Shoal from random weights", method, ".\n");
  return concat("Fine-tuned with Shoal from ", run.base->markdown(), method, ".",
                run.base->license.empty() ? " Check the base model's license before you share this one." : "",
                "\n");
}

std::string describe_kept(const std::optional<Point>& kept, const LeadMetric& lead) {
  if (!kept) return "";
  if (kept->step == 0) {
    return concat(" No step ", lead.higher_is_better ? "raised" : "lowered", " the evaluation ", lead.name,
                  ", so these are the starting weights.");
  }
  return concat(" These are the weights of step ", kept->step, ", which had the ", lead.best(),
                " evaluation ", lead.name, ".");
}

std::string name_of_evaluation(int64_t step) {
  return step == 0 ? "Evaluation before training" : concat("Evaluation at step ", step);
}

// A row of the results. Without figures for the metrics, their cells are empty.
struct ResultRow {
  std::string name;
  double loss;
  double MetricChange::* metrics = nullptr;
};

std::vector<ResultRow> result_rows(const History& history, const std::optional<LossChange>& change) {
  std::vector<ResultRow> rows;
  if (change && change->is_evaluation) {
    rows.push_back({name_of_evaluation(change->before.step), change->before.value, &MetricChange::before});
    if (change->after.step != change->before.step) {
      rows.push_back({name_of_evaluation(change->after.step), change->after.value, &MetricChange::after});
    }
  } else if (const Curve& evaluations = history.evaluations().values; evaluations.count() > 0) {
    rows.push_back({name_of_evaluation(evaluations.last().step), evaluations.last().value});
  }
  if (change && !change->is_evaluation) {
    const std::string steps = change->averaged_steps == 1 ? "step" : concat(change->averaged_steps, " steps");
    rows.push_back({"Training, first " + steps, change->before.value, &MetricChange::before});
    rows.push_back({"Training, last " + steps, change->after.value, &MetricChange::after});
  }
  return rows;
}

std::string results_table(const RunSummary& run, const History& history, const Outcome& outcome) {
  const std::optional<LossChange> change = history.loss_change(outcome.kept, outcome.kept_fields);
  const std::vector<ResultRow> rows = result_rows(history, change);
  if (rows.empty()) return "";
  const std::vector<MetricChange> metrics = change ? change->metrics : std::vector<MetricChange>();
  const auto capitalized = [](std::string_view name) {
    return concat(static_cast<char>(std::toupper(name.front())), name.substr(1));
  };
  std::vector<std::string> columns = {capitalized(run.lead().name)};
  if (run.has_perplexity()) columns.emplace_back("Perplexity");
  for (const MetricChange& metric : metrics) columns.push_back(capitalized(metric.label));
  std::string table = concat("| | ", join(columns, " | "), " |\n|---|");
  for (size_t column = 0; column < columns.size(); ++column) table += "---:|";
  const auto cell = [](double value) { return concat(" ", std::setprecision(5), value, " |"); };
  for (const ResultRow& row : rows) {
    table +=
        concat("\n| ", row.name, " |", cell(row.loss), run.has_perplexity() ? cell(std::exp(row.loss)) : "");
    for (const MetricChange& metric : metrics)
      table += row.metrics != nullptr ? cell(metric.*row.metrics) : " |";
  }
  return table + "\n\n";
}

std::string results_section(const RunSummary& run, const History& history, const Outcome& outcome) {
  const History::Totals& totals = history.totals();
  return concat("\n## Results\n\n", results_table(run, history, outcome), "Steps: ", totals.steps,
                totals.skipped_steps > 0 ? concat(", with ", totals.skipped_steps, " skipped") : "",
                ". Tokens: ", std::llround(totals.tokens), ".", describe_kept(outcome.kept, run.lead()),
                "\n");
}

std::set<std::string> repositories(const DataSummary& data) {
  std::set<std::string> names;
  for (const std::string& name : data.hub_names) names.insert(name.substr(0, name.find('@')));
  return names;
}

std::string name_of_source(const DataSummary& data, const std::string& source) {
  if (data.pipes.contains(source)) return "a pipe";
  const bool is_on_hub = repositories(data).contains(source.substr(0, source.find_first_of("@:")));
  return hub::markdown_code(is_on_hub ? source : hub::public_name(source));
}

std::string data_section(const RunSummary& run) {
  std::string text = "\n## Data\n\n";
  for (const DataSummary& data : run.data) {
    // A glob that the shell expanded may name thousands of files.
    constexpr size_t kMostNames = 10;
    std::vector<std::string> names;
    names.reserve(data.sources.size());
    for (const std::string& source : data.sources) {
      names.push_back(name_of_source(data, source));
    }
    if (names.size() > kMostNames) {
      names.resize(kMostNames);
      names.push_back(concat("and ", data.sources.size() - kMostNames, " more"));
    }
    text += concat("- ", data.role, ": ", data.counts.stored_rows, " rows ",
                   names.empty() ? "held out of the same data" : "from " + join(names), ", with ",
                   data.counts.tokens, " tokens");
    if (run.objective != data::ObjectiveKind::Grpo)
      text += concat(", ", data.counts.supervised_tokens, " of them supervised");
    text += '\n';
  }
  return text;
}

// A setting's source is left out, like any value that may be a path.
std::string settings_section(const RunSummary& run) {
  std::string text = "\n## Settings\n\n";
  for (const auto& [name, value, source] : run.settings) {
    if (value.find('/') == std::string::npos)
      text += concat("- ", name, ": ", hub::markdown_code(value), "\n");
  }
  return text;
}

}  // namespace

hub::ModelCard card_of_run(const RunSummary& run, const History& history, const Outcome& outcome) {
  hub::ModelCard card{.is_adapter = run.lora_rank.has_value(),
                      .body = origin_paragraph(run) + results_section(run, history, outcome) +
                              data_section(run) + settings_section(run)};
  if (run.base) card.set_base(*run.base);
  const std::set<std::string> datasets = repositories(run.data.at(0));
  if (!datasets.empty()) card.metadata["datasets"] = datasets;
  return card;
}

}  // namespace shoal::report
