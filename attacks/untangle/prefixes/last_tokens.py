"""A record's last token is only a label. The output layer's gradient shows it, once all states are known.

That gradient sums each state times its error: the predicted distribution, less 1 at the label.
"""

from collections.abc import Sequence

import torch

from attacks.untangle.prefixes.exact import Tokens
from fedsim import Model, View

# The likeliest words show the errors' common factor.
_LIKELIEST = 50
# A table that the embeddings share holds their gradient too. A label counts if its error is this near -1,
# and no other word's comes halfway.
_TOLERANCE = 0.3


def with_last_tokens(records: Sequence[Tokens], model: Model, view: View) -> list[Tokens]:
    family, output = view.family, model.get_output_embeddings()
    tables = (name for name in (family.output_table, family.word_table) if name in view.update)
    if output is None or not (name := next(tables, None)) or model.get_parameter(name) is not output.weight:
        return list(records)
    states: dict[Tokens, torch.Tensor] = {}
    for record in records:
        own = model.base_model(input_ids=torch.tensor([record], device=model.device))[0][0]
        states |= {record[: end + 1]: state for end, state in enumerate(own)}
    places = {prefix: place for place, prefix in enumerate(states)}
    duals = torch.linalg.pinv(torch.stack(list(states.values())).double())[
        :, [places[each] for each in records]
    ]
    errors, found = view.update[name].to(model.device) @ duals.float(), []
    for record, error in zip(records, errors.T, strict=True):
        predicted = output(states[record]).softmax(-1)
        likeliest = predicted.topk(min(_LIKELIEST, len(predicted))).indices
        factor = (error[likeliest] / predicted[likeliest]).median()
        (lowest, second), (label, _) = (error / factor - predicted).topk(2, largest=False)
        found.append((*record, int(label)) if abs(lowest + 1) < _TOLERANCE and second > -0.5 else record)
    return found
