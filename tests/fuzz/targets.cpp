#include "targets.h"

#include <iomanip>
#include <map>
#include <numeric>

#include "shoal/frontends/launch/hosts.h"
#include "shoal/frontends/serve/protocols.h"
#include "shoal/io/checkpoint/manifest.h"
#include "shoal/io/config/resolve.h"
#include "shoal/io/data/rows.h"
#include "shoal/io/hub/quantized/dequantize.h"
#include "shoal/io/hub/safetensors.h"
#include "shoal/io/hub/torch/tensors.h"
#include "shoal/io/hub/weights.h"
#include "shoal/io/text/chat/message_parser.h"
#include "shoal/models/metadata.h"

namespace shoal::fuzz {
namespace {

constexpr std::string_view kText = "Hello, wörld!\r\n  It's 12345 <s>日本語</s>\t🙂 e\xCC\x81 ";

fs::path put(const fs::path& file, std::string_view bytes) {
  File(file, File::Mode::Replace).write(bytes);
  return file;
}

void safetensors(std::string_view bytes, const fs::path& folder) {
  // A header alone gets its length and the data that it asks for, which mutation would seldom get right.
  std::string file(bytes);
  if (bytes.starts_with('{')) {
    const uint64_t length = bytes.size();
    file = std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + file + std::string(64, '\0');
  }
  const hub::SafetensorsReader reader(put(folder / "model.safetensors", file));
  for (const std::string& name : reader.names()) {
    std::vector<std::byte> values(reader.find(name)->bytes());
    reader.read(name, 0, values);
  }
}

// Reads a tensor's start and then its end, since it may be far larger than its file.
void read_ends(const hub::TensorSources& tensors) {
  for (const auto& [name, source] : tensors) {
    const int64_t elements = source.tensor.elements(), count = std::min<int64_t>(elements, 300);
    std::vector<std::byte> values(count * source.tensor.element_bytes());
    for (const int64_t first : {int64_t{0}, elements - count}) source.read(first, values);
  }
}

void state_dict(std::string_view bytes, const fs::path& folder) {
  read_ends(hub::open_state_dict(put(folder / "pytorch_model.bin", bytes)));
}

// The input is {"quantization_config": ..., "tensors": {NAME: [DTYPE, SHAPE, the first bytes]}}, since a
// mutated file would seldom pass the checks of safetensors.
void quantized(std::string_view bytes, const fs::path& folder) {
  const nn::Fields input(parse_json(bytes, "the input"), "the input");
  using Entry = std::tuple<std::string, std::vector<int64_t>, std::string>;
  hub::TensorSources tensors;
  for (const auto& [name, fields] : input.get<std::map<std::string, Json>>("tensors")) {
    require(fields.is_array() && fields.size() == 3, name, " needs three fields");
    const auto [dtype, shape, start] = nn::Fields(Json{{"entry", fields}}, name).get<Entry>("entry");
    const auto tensor = hub::StoredTensor::of(name, shape, dtype);
    require(std::ranges::all_of(shape, [](int64_t size) { return size >= 0 && size <= 4096; }), name,
            " has no valid shape");
    require(shape.size() <= 4 && tensor.element_bytes() > 0 && tensor.bytes() < 1 << 20, name,
            " is too large");
    std::string data = start;
    data.resize(tensor.bytes());
    tensors[name] = {tensor, folder, [=](int64_t first, std::span<std::byte> into) {
                       tensor.check_range(first, into.size());
                       std::copy_n(
                           reinterpret_cast<const std::byte*>(data.data()) + first * tensor.element_bytes(),
                           into.size(), into.data());
                     }};
  }
  hub::dequantize(tensors, input.json(), input.source());
  read_ends(tensors);
}

void index(std::string_view bytes, const fs::path& folder) {
  for (const auto& [shard, tensors] : hub::read_weight_map(put(folder / "index.json", bytes))) {
    ensure((folder / shard).lexically_normal().string().starts_with(folder.string()), shard, " is outside");
  }
}

void tokenizer(std::string_view bytes, const fs::path& folder) {
  put(folder / "tokenizer.json", bytes);
  const text::Tokenizer tokenizer(folder);
  tokenizer.decode(tokenizer.encode(kText, true));
  for (const text::Tokenizer::Token& token : tokenizer.encode_with_offsets(kText, false)) {
    ensure(token.begin <= token.end && token.end <= kText.size(), "a token lies outside its text");
  }
  std::vector<int32_t> ids(40);
  std::iota(ids.begin(), ids.end(), 0);
  tokenizer.decode(ids);
  tokenizer.is_stable(ids);
  for (const int32_t id : ids) tokenizer.bytes_of(id);
}

void jinja(std::string_view bytes, const fs::path& folder) {
  static const text::Conversation conversation{
      .messages =
          Json::parse(R"([{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Né?"},
          {"role": "assistant", "content": "<think>Hm</think>So", "tool_calls": [{"function": {"name": "f",
          "arguments": {"a": [1, 2.5, null]}}}]}, {"role": "tool", "content": "3"},
          {"role": "assistant", "content": "Yes"}])"),
      .tools = Json::parse(R"([{"type": "function", "function": {"name": "f", "parameters": {}}}])")};
  const auto chat_template = text::ChatTemplate::from_file(put(folder / "template.jinja", bytes), folder);
  chat_template.render(conversation, true);
  const text::ChatTemplate::Marked marked = chat_template.render_marked(conversation);
  for (const auto& [begin, end] : marked.assistant_spans) {
    ensure(begin <= end && end <= marked.text.size(), "a span lies outside its text");
  }
}

// The input is a JSON string. Its first line has the markers that choose the formats, and the rest is a
// reply.
void reply(std::string_view bytes, const fs::path& /*folder*/) {
  static const Json tools = Json::parse(R"([{"function": {"name": "f", "parameters":
      {"properties": {"s": {"type": "string"}, "list": {"type": "array"}}}}}])");
  const Json input = parse_json(bytes, "the input");
  require(input.is_string(), "the input must be a string");
  const std::string_view all = input.get_ref<const std::string&>(), markers = all.substr(0, all.find('\n'));
  using enum text::Ending;
  const auto parse = [&](size_t step, text::Ending ending) {
    text::MessageParser parser("", text::find_reply_format(markers), text::find_tool_call_format(markers),
                               tools);
    std::array<std::string, 3> whole;
    for (size_t at = markers.size() + 1; at < all.size(); at += step) {
      const auto [reasoning, content, calls] =
          parser.push(all.substr(at, step), at + step < all.size() ? NotYet : ending);
      whole[0] += reasoning;
      whole[1] += content;
      for (const text::ToolCall& call : calls) {
        ensure(call.name.empty() || call.arguments.starts_with('{'), "a call's arguments are not an object");
        whole[2] += call.name + call.id + call.arguments + (call.is_complete ? ";" : "");
      }
    }
    return Json(whole).dump();  // This throws if a part is not UTF-8.
  };
  for (const auto ending : {Stop, Cut}) {
    ensure(parse(1, ending) == parse(all.size(), ending), "the message depends on how its text is split");
  }
}

void ds_config(std::string_view bytes, const fs::path& folder) {
  config::resolve_settings({.config = put(folder / "ds_config.json", bytes)}, 2);
}

void model_config(std::string_view bytes, const fs::path& folder) {
  put(folder / "config.json", bytes);
  models::read_model_config(folder);
}

void hostfile(std::string_view bytes, const fs::path& folder) {
  const size_t cut = bytes.find('|');
  const auto hosts = launch::read_hostfile(put(folder / "hostfile", bytes.substr(0, cut)));
  if (cut != std::string_view::npos)
    launch::select_hosts(hosts, {.include = std::string(bytes.substr(cut + 1))});
}

// With the right checksum, without which nothing would be parsed.
void manifest(std::string_view bytes, const fs::path& folder) {
  const std::string rest = concat("\",", bytes.substr(bytes.empty() ? 0 : 1));
  Checksum checksum;
  checksum.add(std::as_bytes(std::span(rest)));
  put(folder / checkpoint::kManifestName,
      concat("{\n  \"checksum\": \"", std::hex, std::setfill('0'), std::setw(16), checksum.value(), rest));
  const checkpoint::CheckResult found = checkpoint::inspect(folder, *comm::single_rank());
  require(!found.damage, found.damage.value_or(""));
}

void pickle(std::string_view bytes, const fs::path& /*folder*/) {
  const hub::Pickle read(std::string(bytes), "the pickle");
}

void zip(std::string_view bytes, const fs::path& folder) {
  for (const auto& [name, member] : hub::list_zip(put(folder / "archive.pt", bytes))) {
    member->read();
  }
}

void rows(std::string_view bytes, const fs::path& folder) {
  static const data::Encoder encoder(folder, std::nullopt);
  data::for_each_row(put(folder / "rows.jsonl", bytes), {},
                     [](const Json& json) { encoder.encode(data::RowFormats({}).read(json)); });
}

// The input is a schema, a grammar or else a regular expression. A few tokens then follow its masks.
void format(std::string_view bytes, const fs::path& folder) {
  static const text::Tokenizer tokenizer(folder);
  static const grammar::Compiler compiler(tokenizer, tokenizer.size());
  grammar::Format read = grammar::regex(std::string(bytes), "the input");
  if (bytes.starts_with('{')) read = grammar::json_schema(parse_json(bytes, "the input"), "the input");
  if (bytes.starts_with("root")) read = grammar::ebnf(std::string(bytes), "the input");
  grammar::Matcher matcher(*compiler.compile(read), {});
  for (int count = 0; count < 32 && matcher.allows_any(); ++count) {
    int64_t token = 397 * count % tokenizer.size();
    while ((matcher.allowed()[token / 32] >> token % 32 & 1) == 0) token = (token + 1) % tokenizer.size();
    matcher.accept(static_cast<int32_t>(token));
  }
}

template <auto kRead>
void request(std::string_view bytes, const fs::path& folder) {
  constexpr int kMostTokens = 8;
  static const data::Encoder encoder(folder, std::nullopt);
  static const inference::ModelInfo facts{.vocabulary_size = encoder.tokenizer().size(),
                                          .max_positions = 4096};
  static const inference::ReplyContext engine{facts, {}, encoder.tokenizer(), 4096};
  static const serve::ServedModel model{"model", 0, encoder, engine, 4096, 8};
  const serve::ParsedRequest order = kRead(serve::Body(bytes), model);
  const grammar::GrammarPtr compiled = order.constraint ? order.constraint([] {}, "") : nullptr;
  for (int64_t sequence = 0; sequence < std::ssize(order.sequences); ++sequence) {
    inference::Request asked = order.sequences[sequence];
    asked.grammar = compiled;
    inference::Reply reply(asked, engine);
    const std::vector<float> logits(facts.vocabulary_size, 1);
    std::vector<int32_t> history = asked.prompt;
    for (int count = 0; count < kMostTokens; ++count) {
      const inference::Output output = reply.next(logits, history);
      order.format->add(sequence, output, order.streams);
      if (output.finish) break;
      history.push_back(output.token);
    }
  }
}

}  // namespace

Target target_named(std::string_view name) {
  static const std::map<std::string_view, Target> targets = {{"safetensors", safetensors},
                                                             {"index", index},
                                                             {"tokenizer", tokenizer},
                                                             {"jinja", jinja},
                                                             {"reply", reply},
                                                             {"ds_config", ds_config},
                                                             {"model_config", model_config},
                                                             {"hostfile", hostfile},
                                                             {"manifest", manifest},
                                                             {"pickle", pickle},
                                                             {"zip", zip},
                                                             {"state_dict", state_dict},
                                                             {"quantized", quantized},
                                                             {"rows", rows},
                                                             {"format", format},
                                                             {"completion", request<serve::read_completion>},
                                                             {"chat", request<serve::read_chat>},
                                                             {"response", request<serve::read_response>},
                                                             {"mii", request<serve::read_mii>}};
  require(targets.contains(name), "there is no target named ", name);
  return targets.at(name);
}

}  // namespace shoal::fuzz
