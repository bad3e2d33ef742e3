"""The batch's vocabulary, read off the embedding gradient (Melis et al., 2019)."""

from attacks._engine.tied import masked_tokens
from attacks._engine.tokens import Rows, leaked_tokens
from fedsim import Attack, AttackContext, NotApplicable, Observation, Reconstruction


class TokenSet(Attack):
    """Lists the tokens whose embedding rows changed. It recovers no order."""

    knows_no_records = True
    works_when = "The word embeddings are trained, and their gradient stands above any noise."

    def reconstruct(self, observation: Observation, context: AttackContext) -> Reconstruction:
        view = observation.view()
        rows, labels = (
            leaked_tokens(view, self.adaptive),
            masked_tokens(view, observation.model_config.vocab_size),
        )
        if rows is None and not len(labels):
            raise NotApplicable("the word embeddings are not trained, so their gradient is not sent.")
        rows = rows or Rows(labels, complete=False)
        special = set(observation.tokenizer.all_special_ids)
        notes = [] if rows.complete else ["Some tokens may lie below the noise or have been pruned away."]
        tokens = [
            row for row in dict.fromkeys([*labels.tolist(), *rows.indices.tolist()]) if row not in special
        ]
        # Every record has a [CLS]. Without its row, what stands out is something else than the batch.
        proven = (
            self.adaptive and rows.complete and observation.tokenizer.cls_token_id in rows.indices.tolist()
        )
        return Reconstruction(token_set=tokens, notes=notes, certified=[proven] * len(tokens))
