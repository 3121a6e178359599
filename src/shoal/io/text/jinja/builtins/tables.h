#pragma once

#include "shoal/io/text/jinja/builtins.h"

// Each file of this folder lists its builtins in a table.
namespace shoal::text::jinja {

using Table = std::span<const Builtin>;

Table global_functions();
Table predicates();

Table sequence_filters();
Table sorting_filters();
Table text_filters();
Table number_filters();
Table html_filters();

// The methods of strings, and of any other value.
Table splitting_methods();
Table searching_methods();
Table layout_methods();
Table character_methods();
Table methods_of(const Value& object);

// Builtins that another file lists or uses.
Value encode_text(Call& call);
Value length_of(Call& call);
Value pretty_print(Call& call);
Value word_wrap(Call& call);
Value urlize(Call& call);

// The pairs of a mapping, each as a tuple.
Items pairs_of(const Value& mapping, Budget& budget);

}  // namespace shoal::text::jinja
