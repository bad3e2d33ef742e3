"""Which field of a file holds the text, the label and the entities: as configured, by name, or by shape."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from fedsim.base.errors import suggest
from fedsim.data import names
from fedsim.data.chats import is_chat
from fedsim.data.formats.rows import Row, Rows
from fedsim.data.labels import label_studio_choices
from fedsim.data.limits import MAX_COLUMNS
from fedsim.data.mentions import MentionFinder
from fedsim.data.notes import BadRecord, excerpt, listed
from fedsim.data.other_texts import check_other_texts, is_text, several_texts
from fedsim.data.source import DataSource
from fedsim.data.tagged import are_chunk_tags, are_tags, as_sequence
from fedsim.data.values import (
    Value,
    as_integer,
    as_name,
    is_blank,
    is_categorical,
    is_labels_only,
    mean_word_count,
    unpacked,
)

_SAMPLE_VALUES = 300
_NAMED_DEPTH = 3
# The field in which `fedsim data convert` writes sensitive spans.
SENSITIVE = "sensitive"


@dataclass(frozen=True)
class Field:
    """A column, or a path into nested objects."""

    path: tuple[str, ...]

    @property
    def name(self) -> str:
        return ".".join(self.path)

    @property
    def key(self) -> str:
        return names.simple(self.path[-1])

    def get(self, row: Row) -> Value:
        value: Value = row
        for step in self.path:
            if isinstance(value, dict):
                value = value.get(step)
            elif isinstance(value, list) and step.isdecimal():
                value = value[int(step)] if int(step) < len(value) else None
            elif isinstance(value, list):
                value = [item.get(step) for item in value if isinstance(item, dict)]
            else:
                return None
        return value


@dataclass
class Roles:
    text: Field | None = None
    # The second text of a pair.
    second: Field | None = None
    # What follows an instruction in the first text.
    input: Field | None = None
    # Whether `text` and `second` hold lists of messages.
    is_chat: bool = False
    tokens: Field | None = None
    label: Field | None = None
    tags: list[Field] = field(default_factory=list)
    spans: list[Field] = field(default_factory=list)
    # Those of `spans` in which a plain string is a mention.
    values: list[Field] = field(default_factory=list)
    sensitive: Field | None = None
    person: Field | None = None

    def in_use(self) -> list[Field]:
        single = [self.text, self.input, self.second, self.tokens, self.label, self.sensitive, self.person]
        return [*filter(None, single), *self.tags, *self.spans]


class Fields:
    """The fields of a file, each with a sample of the rows in which it has a value."""

    def __init__(self, rows: Rows) -> None:
        self._rows, self._notes = rows, rows.notes
        self._samples: dict[Field, list[Row]] = {}
        self._filled: Counter[str] = Counter()
        by_key: defaultdict[str, list[Row]] = defaultdict(list)
        for row in rows.items:
            for key, value in row.items():
                holders = by_key[key]
                if not is_blank(value):
                    holders.append(row)
        if len(by_key) > MAX_COLUMNS:
            raise self._notes.error(f"its records have more than the limit of {MAX_COLUMNS:,} fields.")
        for key, holders in by_key.items():
            self._filled[key] = len(holders)
            # Spread over the file, which may be sorted by label.
            self._add(Field((key,)), holders[:: max(1, len(holders) // _SAMPLE_VALUES)])

    def _add(self, found: Field, sample: list[Row]) -> None:
        self._samples[found] = sample
        if len(found.path) == _NAMED_DEPTH or names.simple(found.path[0]) in names.ENTITIES:
            return
        objects = [value for row in sample if isinstance(value := found.get(row), dict)]
        for key, _ in Counter(key for value in objects for key in value).most_common(50):
            inner = Field((*found.path, key))
            self._add(inner, [row for row in sample if not is_blank(inner.get(row))])

    def named(self, name: str, option: str) -> Field:
        """The field that an option names."""
        known = {found.name: found for found in self._samples}
        alike = [found for found in known.values() if names.simple(found.name) == names.simple(name)]
        alike = alike or [found for found in known.values() if found.key == names.simple(name)]
        if name in known or len(alike) == 1:
            return known.get(name) or alike[0]
        if name.isdecimal() and 1 <= int(name) <= len(self._rows.columns):
            return Field((self._rows.columns[int(name) - 1],))
        deep = Field(tuple(name.split(".")))
        sample = [row for row in self._rows.items if not is_blank(deep.get(row))][:_SAMPLE_VALUES]
        if sample:
            self._samples[deep] = sample
            return deep
        raise self._notes.error(
            f"`{option}` names {excerpt(name)}, which the file lacks. {suggest(name, known)}"
        )

    def assign_roles(self, source: DataSource, with_answers: bool = False) -> Roles:
        roles = Roles(person=self.named(source.person, "person") if source.person else None)
        if self._rows.has_token_per_line:
            roles.tokens, *roles.tags = (found for found in self._samples if found != roles.person)
            return roles
        self._keep_person_apart(roles.person, source)
        if source.label:
            roles.label = self.named(source.label, "label")
        if not self._find_chat(roles, source) and not (
            with_answers and self._find_instruction(roles, source)
        ):
            self._find_text(roles, source)
        self._find_entities(roles, source)
        if roles.second and roles.tags:
            raise self._notes.error("its tags could be those of either text. Set `text` to one column.")
        has_choices = any(list(label_studio_choices(row)) for row in self._rows.items[:_SAMPLE_VALUES])
        if source.label is None and not has_choices:
            self._find_label(roles, source)
        if roles.text and not source.text:
            self._check_text(roles.text, roles, source)
        return roles

    def _keep_person_apart(self, person: Field | None, source: DataSource) -> None:
        """What is trained on reaches the server, and labels stand in the model's config."""
        trained = [*(("text", name) for name in source.texts), ("label", source.label)]
        for option, name in (*trained, *(("entities", name) for name in source.entities or ())):
            if person and name and self.named(name, option) == person:
                raise self._notes.error(f"`person` and `{option}` both name {excerpt(person.name)}.")

    def _check_text(self, text: Field, roles: Roles, source: DataSource) -> None:
        # Beside spans, another text is a masked copy or the like.
        if not (roles.tags or (roles.spans and text.key in names.SURELY_TEXT)):
            used = [found.path for found in (*roles.in_use(), *self._in_options(source))]
            check_other_texts(
                self._samples[text], text.path, used, bool(roles.second) or roles.is_chat, self._notes
            )

    def _in_options(self, source: DataSource) -> list[Field]:
        named = [self.named(name, "sensitive.columns") for name in source.sensitive.columns]
        if source.partition and source.partition.by and source.partition.by != "label":
            named.append(self.named(source.partition.by, "partition.by"))
        return named

    def unused(self, roles: Roles) -> list[Field]:
        used = [found.path for found in roles.in_use()]
        return [
            found
            for found, sample in self._samples.items()
            if sample
            and not isinstance(found.get(sample[0]), dict)
            and not any(found.path[: len(path)] == path for path in used)
        ]

    def _values(self, found: Field) -> list[Value]:
        return [unpacked(found.get(row)) for row in self._samples[found]]

    def _find_chat(self, roles: Roles, source: DataSource) -> bool:
        """Two lists of messages make one chat if they are named, or are a prompt and its completion."""
        named = [self.named(name, "text") for name in source.texts]
        chats = [found for found in named or self._samples if any(map(is_chat, self._values(found)))]
        if not chats or (
            not named and any(each.key in names.SURELY_TEXT and each not in chats for each in self._samples)
        ):
            return False
        if len(chats) < len(named):
            raise self._notes.error("`text` names a chat and a plain text. Name the chat alone.")
        if not named and len(chats) > 1:
            chats.sort(key=lambda found: found.key in names.RESPONSE)
            if len(chats) > 2 or chats[0].key not in names.INSTRUCTION or chats[1].key not in names.RESPONSE:
                raise several_texts([found.path for found in chats], self._notes)
        roles.is_chat, (roles.text, roles.second, *_) = True, (*chats, None)
        return True

    def _find_instruction(self, roles: Roles, source: DataSource) -> bool:
        known = {
            found.key: found for found, sample in self._samples.items() if sample and len(found.path) == 1
        }
        first, second = (
            next((known[key] for key in keys if key in known), None)
            for keys in (names.INSTRUCTION, names.RESPONSE)
        )
        if source.text or not first or not second:
            return False
        inputs = (known[key] for key in names.INSTRUCTION_INPUT if known.get(key, first) != first)
        roles.text, roles.input, roles.second = first, next(inputs, None), second
        return True

    def _find_text(self, roles: Roles, source: DataSource) -> None:
        named, roles.second, *_ = *(self.named(name, "text") for name in source.texts), None, None
        if roles.second:
            roles.text = named
            return
        token_lists = [found for found in ([named] if named else self._samples) if self._holds_tokens(found)]
        known_lists = [found for found in token_lists if found.key in names.TOKENS + names.TEXT or named]
        roles.tokens = next(iter(known_lists), None)
        if named:
            roles.text = None if roles.tokens else named
            return
        strings = {
            found: values
            for found in self._samples
            if found not in (roles.label, roles.person)
            and found not in token_lists
            and not self._holds_tags(found)
            and (values := [value for value in self._values(found) if isinstance(value, str)])
            and (found.key in names.SURELY_TEXT or 2 * len(values) > len(self._samples[found]))
        }
        surely = [found for found in strings if found.key in names.SURELY_TEXT]
        if pair := _find_pair(strings):
            roles.text, roles.second = pair
        elif surely:
            roles.text = min(surely, key=lambda found: (names.SURELY_TEXT.index(found.key), len(found.path)))
        elif roles.tokens:
            roles.text = next((found for found in strings if found.key in ("sentence", "content")), None)
        elif token_lists and any(map(self._holds_tags, self._samples)):
            roles.tokens = token_lists[0]
        else:
            roles.text = self._likeliest_text(strings)

    def _likeliest_text(self, strings: dict[Field, list[str]]) -> Field:
        """The longest field with a name for text, or else the longest by far."""
        lengths = {
            found: mean_word_count(values) * self._filled[found.path[0]] / len(self._rows.items)
            for found, values in strings.items()
            if found.key not in names.SURELY_LABEL + names.IDENTIFIER
            and not (found.key in names.LABEL and self._holds_labels(found))
            and (found.key in names.TEXT or not is_labels_only(values))
        }
        if named := [found for found in lengths if found.key in names.TEXT]:
            return max(named, key=lengths.__getitem__)
        longest = max(lengths.values(), default=0)
        if not lengths or (longest < 1.5 and len(self._samples) > 2):
            choices = listed([found.name for found in self._samples])
            raise self._notes.error(f"none of its columns ({choices}) holds text. If one does, set `text`.")
        rivals = [found for found, length in lengths.items() if length > 0.5 * longest]
        rivals = [found for found in rivals if not is_categorical(strings[found])] or rivals
        if len(rivals) > 1:
            raise several_texts([found.path for found in rivals], self._notes)
        return rivals[0]

    def _holds_tokens(self, found: Field) -> bool:
        values = self._values(found)
        lists = [value for value in values if isinstance(value, list) and value and isinstance(value[0], str)]
        return 2 * len(lists) > len(values) and not self._holds_tags(found)

    def _holds_tags(self, found: Field) -> bool:
        values = self._values(found)
        sequences = [
            as_sequence(value) for value in values if not isinstance(value, str) or len(value) < 10**5
        ]
        if all(len(sequence) < 2 for sequence in sequences) and not any(isinstance(v, list) for v in values):
            return False
        tags = Counter(tag for sequence in sequences for tag in sequence if isinstance(tag, str))
        has_one_each = all(len(sequence) < 2 for sequence in sequences)
        return are_tags(tags) and not (has_one_each and found.key in names.LABEL and "O" not in tags)

    def _holds_numbered_tags(self, found: Field, tokens: Field | None) -> bool:
        if tokens is None or not any(word in found.key for word in ("tag", "label", "ner")):
            return False
        pairs = [(unpacked(found.get(row)), unpacked(tokens.get(row))) for row in self._samples[found]]
        fitting = sum(
            isinstance(tags, list)
            and len(tags) == len(as_sequence(words))
            and all(type(tag) is int for tag in tags)
            for tags, words in pairs
        )
        return 2 * fitting > len(pairs)

    def _find_entities(self, roles: Roles, source: DataSource) -> None:
        if source.entities is not None:
            for found in (self.named(name, "entities") for name in source.entities):
                if self._holds_tags(found) or (
                    source.tag_names and self._holds_numbered_tags(found, roles.tokens)
                ):
                    roles.tags.append(found)
                else:
                    roles.spans.append(found)
            roles.values = roles.spans
            return
        free = [
            found
            for found in self._samples
            if found not in roles.in_use() and names.simple(found.path[0]) not in names.NOT_ENTITIES
        ]
        finder = MentionFinder(source.span)
        spans = [found for found in free if self._holds_mentions(found, roles, finder)]
        spans = [found for found in spans if Field(found.path[:-1]) not in spans]
        if Field((SENSITIVE,)) in spans:
            roles.sensitive = spans.pop(spans.index(Field((SENSITIVE,))))
        known = [found for found in spans if found.key in names.ENTITIES]
        roles.spans = [min(known, key=lambda found: names.ENTITIES.index(found.key))] if known else spans
        roles.values = [
            found for found in roles.spans if found.key in names.SURELY_ENTITIES or self._is_by_type(found)
        ]
        tags = [
            found
            for found in free
            if self._holds_tags(found)
            and not are_chunk_tags(str(tag) for value in self._values(found) for tag in as_sequence(value))
        ]
        if not roles.spans:
            roles.tags = tags or self._numbered_tags(free, roles, source)
        if others := [found.name for found in spans + tags if found not in roles.in_use()]:
            self._notes.warn(
                f"{listed(others)} may hold entities too, but went unread; `entities` takes a list"
            )

    def _numbered_tags(self, free: list[Field], roles: Roles, source: DataSource) -> list[Field]:
        numbered = [found for found in free if self._holds_numbered_tags(found, roles.tokens)]
        if numbered and not source.tag_names:
            raise self._notes.error(
                f"the tags in {excerpt(numbered[0].name)} are numbers, and the file does not say what they "
                "mean. List their names in order, as in `tag_names: [O, B-PER, I-PER]`."
            )
        return numbered[:1]

    def _is_by_type(self, found: Field) -> bool:
        """Whether the field is like {type: [value, ...]}."""
        return found.key in names.ENTITIES and all(
            isinstance(value, dict) and all(isinstance(item, list | str) for item in value.values())
            for value in self._values(found)
        )

    def _holds_mentions(self, found: Field, roles: Roles, finder: MentionFinder) -> bool:
        if self._holds_tags(found) or self._holds_numbered_tags(found, roles.tokens):
            return False
        is_named, is_by_type = found.key in names.ENTITIES, self._is_by_type(found)
        body = roles.text or roles.tokens
        located = quoted = present = 0
        for row in self._samples[found]:
            value, text = unpacked(found.get(row)), str(body.get(row) if body else "")
            is_nested = isinstance(value, list | dict)
            # Count a damaged list too, so that the builder reports it.
            if found.key in names.SURELY_ENTITIES and (is_nested or str(value).startswith(("[", "{"))):
                return True
            if not is_nested:
                continue
            try:
                mentions = finder.find(value, text, is_by_type)
            except BadRecord:
                located += is_named
                continue
            located += sum(
                mention.start is not None and (is_named or bool(mention.type)) for mention in mentions
            )
            quotes = [mention.quote for mention in mentions if mention.start is None and mention.quote]
            quoted, present = quoted + len(quotes), present + sum(quote in text for quote in quotes)
        return located > 0 or 2 * present > quoted

    def _find_label(self, roles: Roles, source: DataSource) -> None:
        unused = self.unused(roles)
        by_name = [
            found
            for found in self._samples
            if found.key in names.LABEL
            and (found in unused or found.key == "cats")
            and self._holds_labels(found)
        ]
        surely = [found for found in by_name if found.key in names.SURELY_LABEL]
        is_annotated = roles.tags or roles.spans
        candidates = surely or by_name
        if not candidates and not is_annotated and not source.default_label:
            taken = self._in_options(source)
            candidates = self._shaped_like_labels([found for found in unused if found not in taken])
            if len(candidates) == 1 and (self._rows.has_names or len(unused) > 1):
                self._notes.warn(
                    f"column {excerpt(candidates[0].name)} was taken for the label; set `label` if not"
                )
        if len(candidates) == 1:
            roles.label = candidates[0]
        elif candidates and not is_annotated:
            choices = listed([found.name for found in candidates])
            self._notes.warn(f"the label could be any of {choices}, so none was read; set `label` to one")

    def _holds_labels(self, found: Field) -> bool:
        values = self._values(found)
        items = (item for value in values for item in (value if isinstance(value, list) else ()))
        is_short = mean_word_count([value for value in values if isinstance(value, str)]) <= 5
        return (is_short or found.key in names.SURELY_LABEL) and not any(
            isinstance(item, list | dict) for item in items
        )

    def _shaped_like_labels(self, unused: list[Field]) -> list[Field]:
        columns = {}
        for found in unused:
            values = self._values(found)
            is_flat = not any(isinstance(value, list | dict) for value in values)
            is_mostly_filled = self._filled[found.path[0]] >= 0.8 * len(self._rows.items)
            spelt = [as_name(value) or "" for value in values]
            if (
                is_flat
                and is_mostly_filled
                and not (_is_identifier(found, values) or is_text(found.path, spelt))
            ):
                columns[found] = spelt
        if len(unused) == 1:
            return [
                found
                for found, values in columns.items()
                if is_categorical(values) or (len(values) < 20 and mean_word_count(values) <= 4)
            ]
        recurring = [found for found, values in columns.items() if is_categorical(values)]
        varied = [found for found in recurring if len(set(columns[found])) > 1]
        # With no names to go by, a column of class numbers is preferred to one of codes, as in CoLA.
        numbered = [
            found
            for found, values in columns.items()
            if sum(len(value) == 1 and value.isdigit() for value in values) >= 0.9 * len(values)
        ]
        return numbered if len(numbered) == 1 and not self._rows.has_names else varied


def _find_pair(strings: dict[Field, list[str]]) -> list[Field] | None:
    """Two fields with the names of a pair, unless another is surely the text. An answer may be a label."""
    known = {
        found.key: found
        for found, values in strings.items()
        if found.key != "answer" or is_text(found.path, values)
    }
    surely = known.keys() & names.SURELY_TEXT
    pairs = (pair for pair in names.PAIRS if surely <= set(pair) <= known.keys())
    return next(([known[key] for key in pair] for pair in pairs), None)


def _is_identifier(found: Field, values: list[Value]) -> bool:
    numbers = [number for value in values if (number := as_integer(value)) is not None]
    counts_up = len(numbers) == len(values) > 2 and numbers == sorted(set(numbers))
    is_named_so = found.key in names.IDENTIFIER or found.path[-1].lower().endswith(("_id", " id"))
    return counts_up or is_named_so or names.is_person(found.path)
