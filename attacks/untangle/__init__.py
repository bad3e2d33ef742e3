"""Rebuilds the records of a batch from one update. docs/untangle.md has a figure of the stages."""

import time
from collections.abc import Container, Sequence
from dataclasses import replace
from functools import partial

import torch
from pydantic import Field

from attacks.untangle.adam import without_adam
from attacks.untangle.anchors.finding import find_anchors
from attacks.untangle.anchors.records import AnchoredRecords
from attacks.untangle.certify import Recovered, placed_records
from attacks.untangle.chains.counting import shuffled_activations
from attacks.untangle.chains.search import ChainSearch
from attacks.untangle.draft import SpecialTokens, first_draft
from attacks.untangle.encoder import Encoder
from attacks.untangle.gradients import Gradients
from attacks.untangle.key_spans import read_key_spans
from attacks.untangle.lengths import likely_sizes, record_count
from attacks.untangle.pairs import by_text
from attacks.untangle.placement import embedding_rows, place
from attacks.untangle.prefixes.decoder import Decoder
from attacks.untangle.prefixes.reading import read_prefixes
from attacks.untangle.reading import TokenCount, read_spans, sample_activations, token_count
from attacks.untangle.search import Search
from attacks.untangle.vocabulary import find_vocabulary
from fedsim import (
    Attack,
    AttackContext,
    Language,
    NotApplicable,
    Observation,
    Reach,
    Reconstruction,
    View,
    family_of,
)

# Heaps' law: estimates the number of tokens from the number of distinct ones.
_HEAPS_EXPONENT = 1.08
# For memory: chaining keeps about 300 tables of all pairs of tokens.
_MAX_CHAINED_TOKENS = 1200
_MIN_SAMPLED_TOKENS = 200
# Adapters and distorted gradients carry less information in each layer, so more layers are read.
_DEPTH_FACTOR = 2
# Tokens as a share of the feed-forward width. Above it, even a wrong draft's activations span the layer.
_MAX_LINKED_SHARE = 1.25
# The same. Above it, too few dimensions are free for the search to improve on the anchors.
_MAX_REPAIRED_SHARE = 0.8
# Tokens as a multiple of a decoder's width. About half are distinct words, which must be fewer than that.
_MAX_GROWN_SHARE = 1.5
_TOO_MANY, _UNREADABLE = "The update holds too many tokens", "No feed-forward gradient can be read"
_ONLY_B = (
    "Only LoRA's B has a gradient. It shows about as many tokens as a head is wide, and does not link them "
    "into records. This may understate the leak."
)
_UNSETTLED = "It stopped before it had settled. Raise `{}` for a stronger test."


class Untangle(Attack):
    """Finds each position's tokens, links them into records, and checks those against the gradient."""

    decisive = True
    knows_no_records = True
    works_when = (
        "An encoder with its first layers trained, and little noise. Up to a third as many tokens in an "
        "update as a feed-forward layer is wide, or four fifths with dropout off. One local step, or a few "
        "of SGD. Under random pruning, a single record. A decoder without dropout, up to one and a half"
        " times as many tokens as it is wide, or under LoRA a few times its rank."
    )

    layers: int = Field(3, ge=1)
    rounds: int = Field(50, ge=1)
    # It stops after this many rounds without improvement.
    patience: int = Field(5, ge=1)

    def reach(self, observation: Observation) -> Reach:
        config, family = observation.model_config, family_of(observation.model_config)
        width = getattr(config, "intermediate_size", 4 * config.hidden_size)
        if family.is_causal:
            width = getattr(config, "n_inner", None) or width
            return Reach(tokens=int(min(_MAX_GROWN_SHARE * config.hidden_size, _MAX_REPAIRED_SHARE * width)))
        if family.shares_layers:
            # Its gradient holds every token once for each depth.
            return Reach(tokens=width // 3 // config.num_hidden_layers)
        is_projected = getattr(config, "embedding_size", config.hidden_size) != config.hidden_size
        is_exact = observation.training.dropout == 0 and not is_projected
        if is_exact and {family.word_table, family.position_table} <= observation.reply().keys():
            return Reach(tokens=int(_MAX_REPAIRED_SHARE * width))
        return Reach(tokens=width // 3)

    def prepare(self, language: Language) -> list[str]:
        full = Untangle()
        short = [key for key in ("layers", "rounds", "patience") if getattr(self, key) < getattr(full, key)]
        if not short:
            return []
        return [f"It runs with fewer {' and '.join(short)} than by default, so it may understate the leak."]

    def reconstruct(self, observation: Observation, context: AttackContext) -> Reconstruction:
        return self.read(observation, observation.view(), context)

    @torch.no_grad()
    def read(self, observation: Observation, view: View, context: AttackContext) -> Reconstruction:
        began, model = time.monotonic(), observation.model().to(context.device)
        is_causal = view.family.is_causal
        encoder = Decoder(model, _DEPTH_FACTOR * self.layers) if is_causal else Encoder(model, self.layers)
        if not observation.records or not any(tensor.any() for tensor in view.update.values()):
            raise NotApplicable("the update is all zeros, or the batch is empty.")
        sent = observation.weights() if observation.training.upload == "weights" else None
        gradients = Gradients(view, sent, encoder)
        weaknesses = _weaknesses(gradients, observation.pairs and not is_causal)
        read = [list(map(encoder.name_of, layers)) for layers in (encoder.readers, *encoder.span_layers)]
        if self.adaptive and (inverted := without_adam(observation, view, read)):
            gradients = Gradients(inverted, None, encoder)
        elif (is_causal or encoder.has_positions) and not gradients.shows_activations():
            gradients = Gradients(view, sent, type(encoder)(model, _DEPTH_FACTOR * self.layers, outputs=True))
        elif not is_causal and encoder.has_positions and gradients.is_distorted(encoder.layers[0].contract):
            gradients = Gradients(view, sent, Encoder(model, _DEPTH_FACTOR * self.layers))
        if is_causal:
            longest = max(observation.lengths or [observation.training.max_length])
            grown, notes = read_prefixes(gradients, model, observation.records, longest, self.layers, context)
            return replace(_unsearched(grown, (), notes, context), weaknesses=weaknesses)

        def report(spent: float, total: float) -> None:
            """The search counts its own seconds. The stages before it are part of the work."""
            before = time.monotonic() - began - spent
            context.progress(before + spent, before + total)

        found = self._rebuild(observation, gradients, replace(context, progress=report))
        ids = [[token % len(encoder.words) for token in record] for record in found.ids or ()]
        return replace(found, ids=ids, weaknesses=weaknesses)

    def _rebuild(
        self, observation: Observation, gradients: Gradients, context: AttackContext
    ) -> Reconstruction:
        view, encoder, tokenizer = gradients.view, gradients.encoder, observation.tokenizer
        special = SpecialTokens(tokenizer.cls_token_id, tokenizer.sep_token_id)
        try:
            vocabulary = find_vocabulary(gradients, encoder, self.adaptive)
        except NotApplicable:
            if (placed := read_key_spans(gradients, observation.records, context)) is None:
                raise
            return _unsearched(placed, special, [_ONLY_B], context)
        tokens = [token for token in vocabulary.tokens.tolist() if token < len(tokenizer)]
        if not set(tokens) - set(tokenizer.all_special_ids):
            return _reconstruction([], special, 0, ["No token stands above the noise."])
        tokens = [token for token in dict.fromkeys([*special, *tokens]) if token != tokenizer.pad_token_id]
        lengths = observation.lengths
        if not encoder.has_positions:
            words = vocabulary.tokens.new_tensor([token for token in tokens if token not in special])
            return self._chain(observation, gradients, words, special, context)
        vocabulary = replace(
            vocabulary,
            tokens=vocabulary.tokens.new_tensor(tokens),
            longest=max(lengths or [vocabulary.longest]),
        )

        placement = place(gradients, encoder, vocabulary)
        if observation.pairs:
            placement = by_text(placement, encoder, *special)
            special = special._replace(end=special.end + len(encoder.words))
        records, notes = observation.records, []
        if not lengths and observation.labels is None and view.training.sampling != "shuffle":
            records = record_count(placement, records, view.training)
            notes.append(
                "The number of records is private, so it was estimated. "
                "`knowledge: [lengths]` gives the stronger test."
            )
        sizes = partial(likely_sizes, placement, special.end, records, lengths=lengths)
        draft, anchored = first_draft(placement, special, sizes(TokenCount())), None
        width = encoder.width if encoder.outputs else encoder.layers[0].contract.in_features
        tables = embedding_rows(gradients, replace(vocabulary, tokens=placement.words))
        if not context.out_of_time() and (
            found := find_anchors(gradients, tables, placement, draft, special)
        ):
            guess = [len(slots) for slots in draft.records()]
            anchored = AnchoredRecords(*found, placement, special, guess, bool(lengths), context)
            draft = anchored.draft
            if all(record.certified for record in anchored.found):
                return _reconstruction(anchored.found, special, 0, notes)
            if draft.size > _MAX_REPAIRED_SHARE * width:
                return _unrepaired(anchored, special, notes, _TOO_MANY, context)
            # Without the gradient's magnitudes, the spans of several steps favour wrong drafts.
            if view.imitate and view.training.steps > 1:
                return _unrepaired(anchored, special, notes, "Several steps have lost their sizes", context)

        max_linked = round(_MAX_LINKED_SHARE * width)
        sample = partial(sample_activations, encoder, placement, special)
        guessed = round(len(tokens) ** _HEAPS_EXPONENT)
        spans = read_spans(gradients, encoder, sample, guessed) if len(tokens) < max_linked else []
        count = token_count(spans, encoder, records)
        if anchored and not spans:
            return _unrepaired(anchored, special, notes, _UNREADABLE, context)
        draft = draft if anchored else first_draft(placement, special, sizes(count))
        if not spans or draft.size > max_linked:
            cause = _TOO_MANY if draft.size > max_linked else _UNREADABLE
            note = (
                f"{cause}, so tokens were placed but neither linked nor repaired. This understates the leak."
            )
            return _unsearched(placed_records(draft, placement), special, [*notes, note], context)
        search = Search(encoder, spans, placement, draft, special, bool(lengths), count, anchored)
        return self._search(search, context, notes)

    def _chain(
        self,
        observation: Observation,
        gradients: Gradients,
        words: torch.Tensor,
        special: SpecialTokens,
        context: AttackContext,
    ) -> Reconstruction:
        encoder, records = gradients.encoder, observation.records
        total = sum(observation.lengths or ()) or round(len(words) ** _HEAPS_EXPONENT) + 2 * records
        readable = total <= min(_MAX_CHAINED_TOKENS, encoder.layers[0].contract.in_features)
        sample = words.repeat(max(1, _MIN_SAMPLED_TOKENS // len(words)))
        spans = (
            read_spans(gradients, encoder, lambda: shuffled_activations(encoder, sample, special))
            if readable
            else []
        )
        if not spans:
            cause = _UNREADABLE if readable else _TOO_MANY
            note = f"{cause}, so the tokens come in no order. This understates the leak."
            parts = [Recovered(part.tolist(), 0.0) for part in words.tensor_split(records)]
            return _reconstruction(parts, special, 0, [note])
        total = token_count(spans, encoder, records).total or total
        records = min(records, len(words))
        return self._search(ChainSearch(encoder, spans, words, special, records, total), context, [])

    def _search(
        self, search: Search | ChainSearch, context: AttackContext, notes: list[str]
    ) -> Reconstruction:
        cut_short, began = False, time.monotonic()
        while not search.solved and search.idle_rounds < self.patience:
            if search.rounds == self.rounds or context.out_of_time():
                limit = "rounds" if search.rounds == self.rounds else "max_seconds"
                notes.append(_UNSETTLED.format(limit))
                cut_short = True
                break
            search.round()
            # It mostly ends for lack of improvement, long before its last round.
            spent, rounds_left = time.monotonic() - began, 1 + self.patience - search.idle_rounds
            context.progress(spent, spent * (1 + rounds_left / search.rounds))
        return replace(
            _reconstruction(search.found, search.special, search.rounds, notes), cut_short=cut_short
        )


def _weaknesses(gradients: Gradients, pairs: bool) -> list[str]:
    view = gradients.view
    causes = {
        "dropped entries": view.known,
        "an update that keeps only signs, or is otherwise distorted": view.imitate,
        "pairs of texts without the gradients of the word and position tables": pairs
        and not {view.family.word_table, view.family.position_table} <= view.update.keys(),
        "dropout, or Adam's steps, in a decoder": view.family.is_causal
        and (
            gradients.dropout_rate or (view.training.upload == "weights" and view.training.optimizer != "sgd")
        ),
        "several local steps": view.training.steps > 1,
        "training in half precision": view.training.bf16,
        "noise that differs from entry to entry": view.noise_shape,
        "updates without the first feed-forward layers, such as LoRA's": not all(
            gradients.has(layer.contract) for layer in gradients.encoder.layers
        ),
    }
    return [cause for cause, holds in causes.items() if holds]


def _unrepaired(
    anchored: AnchoredRecords, special: SpecialTokens, notes: list[str], cause: str, context: AttackContext
) -> Reconstruction:
    note = f"{cause}, so the records rest on anchors alone. This may understate the leak."
    return _unsearched(anchored.found, special, [*notes, note], context)


def _unsearched(
    found: Sequence[Recovered], special: Container[int], notes: list[str], context: AttackContext
) -> Reconstruction:
    cut_short = context.out_of_time()
    if cut_short:
        notes = [*notes, _UNSETTLED.format("max_seconds")]
    return replace(_reconstruction(found, special, 0, notes), cut_short=cut_short)


def _reconstruction(
    found: Sequence[Recovered], special: Container[int], rounds: int, notes: list[str]
) -> Reconstruction:
    return Reconstruction(
        ids=[[token for token in record.tokens if token not in special] for record in found],
        confidence=[record.confidence for record in found],
        certified=[record.certified for record in found],
        steps_run=rounds,
        notes=notes,
    )
