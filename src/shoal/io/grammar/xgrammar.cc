// Compiles the needed sources of xgrammar as one unit, with the functions through which Shoal calls them.

#include "shoal/io/grammar/xgrammar.h"

#include "shoal/core/error.h"
#include "shoal/io/grammar/budget.h"

// Its namespace becomes an unnamed one. So no code is generated for what Shoal does not call, the sources that
// only such code needs can be left out, and a program may also link another release of xgrammar.
#define xgrammar

#define XGRAMMAR_LOG_CUSTOMIZE 1
#include "support/logging.h"

// xgrammar cannot be interrupted. But its debug checks stand in the accessors that all its loops call, so each
// becomes a step of the budget.
#undef XGRAMMAR_DCHECK
#define XGRAMMAR_DCHECK(condition) \
  for (shoal::grammar::Budget::spend(); false;) XGRAMMAR_ICHECK(condition)

#include "compiled_grammar.cc"
#include "earley_parser.cc"
#include "fsm.cc"
#include "fsm_builder.cc"
#include "grammar.cc"
#include "grammar_builder.cc"
#include "grammar_compiler.cc"
#include "grammar_functor.cc"
#include "grammar_matcher.cc"
#include "grammar_parser.cc"
#include "grammar_printer.cc"
#include "suffix_automata.cc"
#include "testing.cc"
#include "tokenizer_info.cc"

namespace xgrammar {

void LogFatalImpl(const std::string&, int, const std::string& message) { shoal::reject(message); }

// Its warnings concern features that Shoal's grammars never use.
void LogMessageImpl(const std::string&, int, int, const std::string&) {}

// Only a derived class may name these members.
struct ParserMemory : EarleyParser {
  static int64_t of(const EarleyParser& parser) {
    const auto bytes_of = [](const auto& rows) {
      return (rows[rows.size() - 1].end() - rows[0].begin()) * sizeof(*rows[0].begin());
    };
    int64_t bytes = bytes_of(parser.*&ParserMemory::scanable_state_history_) +
                    bytes_of(parser.*&ParserMemory::rule_id_to_completable_states_);
    for (const auto& flags : parser.*&ParserMemory::fsm_state_flags_cache_) bytes += flags.size();
    return bytes;
  }
};

}  // namespace xgrammar

namespace shoal::grammar {

struct Vocabulary {
  xgrammar::TokenizerInfo info;
};

struct Grammar {
  xgrammar::CompiledGrammar compiled;
};

std::shared_ptr<const Vocabulary> index_vocabulary(const std::vector<std::string>& tokens) {
  const std::vector<int32_t> end_tokens;  // They differ between requests, so the Matcher decides on them.
  return std::make_shared<Vocabulary>(Vocabulary{{tokens, xgrammar::VocabType::RAW, std::nullopt, end_tokens}});
}

void parse_rules(const std::string& rules, const std::string& root) { xgrammar::ParseEBNF(rules, root); }

void build_automata(const std::string& rules) {
  // For each rule that it enters, a parser takes a byte for every state of the whole grammar. One character
  // can make it enter them all.
  constexpr int64_t kMostBytesOfFlags = 512 << 20;
  const xgrammar::Grammar grammar = xgrammar::GrammarOptimizer::Apply(xgrammar::Grammar::FromEBNF(rules));
  if (int64_t{grammar->NumRules()} * grammar->complete_fsm.NumStates() > kMostBytesOfFlags) throw OverBudget();
}

std::shared_ptr<const Grammar> compute_masks(const std::string& rules, const Vocabulary& vocabulary) {
  // Nothing is shared between grammars, since an interrupted compilation could leave it half changed.
  xgrammar::GrammarCompilerSub compiler(vocabulary.info, /*max_threads=*/1, /*rule_level_cache=*/std::nullopt,
                                        /*enable_dynamic_compilation=*/false);
  return std::make_shared<Grammar>(Grammar{compiler.CompileGrammar(rules, "root")});
}

int64_t memory_of(const Grammar& grammar) { return grammar.compiled.MemorySizeBytes(); }

struct Parser::State {
  xgrammar::GrammarMatcher matcher;
  int vocabulary_size;
};

Parser::Parser(const Grammar& grammar)
    : state_(new State{xgrammar::GrammarMatcher(grammar.compiled),
                       grammar.compiled.GetTokenizerInfo().GetVocabSize()}) {}
Parser::Parser(Parser&&) noexcept = default;
Parser& Parser::operator=(Parser&&) noexcept = default;
Parser::~Parser() = default;

void Parser::fill(std::vector<uint32_t>& mask) {
  int64_t words = xgrammar::GetBitmaskSize(state_->vocabulary_size);
  mask.resize(words);
  DLTensor tensor{mask.data(), {kDLCPU, 0}, /*ndim=*/1, xgrammar::GetBitmaskDLType(), &words};
  state_->matcher.FillNextTokenBitmask(&tensor);
  // xgrammar may set the bits beyond the last token.
  if (const int used = state_->vocabulary_size % 32; used != 0) mask.back() &= (1U << used) - 1;
}

bool Parser::accept(int32_t token) { return state_->matcher.AcceptToken(token); }
bool Parser::accept(const std::string& bytes) { return state_->matcher.AcceptString(bytes); }
void Parser::roll_back(int count) { state_->matcher.Rollback(count); }
bool Parser::is_complete() const { return state_->matcher.IsCompleted(); }
int64_t Parser::memory() const { return xgrammar::ParserMemory::of(*state_->matcher.ImplPtr()); }

}  // namespace shoal::grammar
