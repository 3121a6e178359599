"""Seeded JSON schemas that use every keyword which Shoal enforces. Each has some instance."""

import random

NAMES = ["a", "name", "é", 'say "hi"', "a/b", "\\", "tab\t", "", "title", "$ref", "日本", "properties"]
VALUES = [None, True, 0, -1.5, 1e21, "", "a\nb", 'q"', "😀", "</s>", [1, [2]], {"title": {"b": None}}]
PATTERNS = [
    r"^[a-z]{2,5}\d?$",
    r"^(ab|c\.)+$",
    r"^\w+@\w+\.(com|org)$",
    r"^[^a-z\s]{1,3}$",
    r'^"\\\n$',
    r"^\D\W\S$",
    r"^.{3,20}$",
    r"^é[α-ω]*$",
    r"^x|y$",
    r"^$|^[-+]?\d{1,3}(,\d{3})*$",
    r"[0-9]",
]
FORMATS = [
    "date",
    "time",
    "date-time",
    "duration",
    "email",
    "hostname",
    "ipv4",
    "ipv6",
    "uuid",
    "uri",
    "color",
]


class Schemas:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.definitions = {}

    def document(self):
        schema = self.any(3)
        return schema | {"$defs": self.definitions} if self.definitions else schema

    def any(self, depth):
        leaves = [self.number, self.integer, self.string, self.listed, self.simple]
        nested = [
            self.record,
            self.record,
            self.array,
            self.map,
            self.choice,
            self.tagged,
            self.combined,
            self.tree,
        ]
        return (
            self.rng.choice(nested)(depth - 1)
            if self.rng.random() < depth / 3.5
            else self.rng.choice(leaves)()
        )

    def some_of(self, **keywords):
        return {key: value for key, value in keywords.items() if self.rng.random() < 0.6}

    def define(self, schema):
        name = f"def {len(self.definitions)}"
        self.definitions[name] = schema
        return {"$ref": "#/$defs/" + name.replace(" ", "%20")}

    def bounds(self, low, high):
        lower, upper = (
            self.rng.choice(["minimum", "exclusiveMinimum"]),
            self.rng.choice(["maximum", "exclusiveMaximum"]),
        )
        return self.some_of(**{lower: low, upper: high})

    def number(self):
        scale = 10.0 ** self.rng.randint(-9, 20)
        low = self.rng.choice([0, self.rng.uniform(-2, 1) * scale])
        return {"type": "number", **self.bounds(low, low + self.rng.choice([1, 1e-7]) * scale)}

    def integer(self):
        low = self.rng.choice([0, -3.5, self.rng.randint(-(10**6), 10**6), 2**63 - 2000, -(2**63)])
        if abs(low) < 10**7 and self.rng.random() < 0.3:
            bounds = self.rng.choice([{}, {"minimum": 0}, {"minimum": low, "maximum": low + 900}])
            return {"type": "integer", "multipleOf": self.rng.randint(1, 12), **bounds}
        return {"type": "integer", **self.bounds(low, low + self.rng.choice([2, 11, 1000]))}

    def string(self):
        least = self.rng.randint(0, 4)
        lengths = self.some_of(minLength=least, maxLength=least + self.rng.choice([0, 3, 200]))
        kinds = [
            lengths,
            {"pattern": self.rng.choice(PATTERNS)},
            {"pattern": f"^{self.pattern(2)}$"},
            {"format": self.rng.choice(FORMATS)},
            {"pattern": r"^[A-Z]*[a-z]*$", **lengths},
        ]
        return {"type": "string", **self.rng.choice(kinds)}

    def pattern(self, depth):
        def term():
            count = self.rng.choice(["", "", "?", "*", "+", "{2}", "{2,}", "{0,2}", "{1,3}"])
            if depth == 0 or self.rng.random() < 0.6:
                return self.rng.choice(["a", "b", "[ab]", "é", '"', r"\\"]) + count
            return f"({'|'.join(self.pattern(depth - 1) for _ in range(self.rng.randint(1, 2)))}){count}"

        return "".join(term() for _ in range(self.rng.randint(1, 2))) + self.rng.choice(["", "c"])

    def listed(self):
        kinds = [
            {"const": self.rng.choice(VALUES)},
            {"enum": self.rng.sample(VALUES, 4)},
            {"enum": VALUES, "type": ["string", "number"], "minLength": 2, "maximum": -1},
        ]
        return self.rng.choice(kinds)

    def simple(self):
        return self.rng.choice(
            [{}, {"type": "boolean"}, {"type": ["null", "integer"], "minimum": 7, "title": "T"}]
        )

    def record(self, depth):
        names = self.rng.sample(NAMES, self.rng.randint(0, 4))
        required = [name for name in names if self.rng.random() < 0.6]
        properties = {name: self.any(depth) for name in names}
        if self.rng.random() < 0.2:
            return {
                "properties": properties,
                "required": [*required, "more"],
                "additionalProperties": self.any(0),
            }
        return {"type": "object", "properties": properties, "required": required} | self.some_of(
            additionalProperties=False
        )

    def array(self, depth):
        least = self.rng.randint(0, 3)
        tuple_ = [self.any(depth) for _ in range(self.rng.randint(1, 3))]
        if self.rng.random() < 0.2:
            return {
                "type": "array",
                "prefixItems": tuple_,
                "items": False,
                "minItems": min(least, len(tuple_)),
            }
        sizes = self.some_of(minItems=least, maxItems=least + self.rng.randint(0, 2), prefixItems=tuple_)
        return {"type": "array", "items": self.any(depth), **sizes}

    def map(self, depth):
        value = self.any(depth)
        kinds = [
            {"additionalProperties": value},
            {
                "additionalProperties": value,
                "propertyNames": self.rng.choice([self.string(), {"enum": NAMES}]),
            },
            {"patternProperties": {self.rng.choice(PATTERNS): value}, "additionalProperties": False},
        ]
        return {"type": "object", **self.rng.choice(kinds), **self.some_of(minProperties=1, maxProperties=2)}

    def choice(self, depth):
        if self.rng.random() < 0.3:
            return {"oneOf": [self.string(), self.number(), self.array(depth), {"const": None}]}
        return {"anyOf": [self.any(depth) for _ in range(self.rng.randint(1, 3))]}

    def tagged(self, depth):
        def variant(tag):
            properties = {"value": self.any(depth), "kind": {"const": tag}}
            return self.define({"type": "object", "properties": properties, "required": ["kind"]})

        return {"oneOf": [variant(tag) for tag in ("cat", "dog", 3)]}

    def combined(self, depth):
        base = self.define({"type": "object", "properties": {"n": {"type": "integer", "minimum": 5}}})
        more = {"properties": {"n": {"maximum": 8}, "other": self.any(depth)}, "required": ["n"]}
        return self.rng.choice([{"allOf": [base, more]}, base | more, more | {"anyOf": [base, {"const": 1}]}])

    def tree(self, depth):
        node = {"type": "object", "required": ["next"]}
        reference = self.define(node)
        node["properties"] = {"value": self.any(depth), "next": {"anyOf": [reference, {"type": "null"}]}}
        return reference
